// What `draw` lists. Public: see docs/game-contract.md.
#pragma once

#include "maths.h"

namespace pt {

// Mirrored in puffer_train/games/interface.py.
struct Shape {
  enum Kind : i32 {
    kBackground,
    kRectangle,
    kCircle,
    kLine,
    kText,
    kCenteredText,
    kQuad,
    kImage,
    kClip,
    kEndOfClip
  };
  Kind kind;
  u32 color;
  float x, y, x2, y2, size;
  char text[68] = {};
  float transparency = 0;
  float corners[8] = {};  // x and y, clockwise from an image's top left
  // An image's pixels are these RGBA bytes, or else those of the file in `text`. Its part that is
  // shown begins at x and y and is x2 by y2, where a negative length mirrors it and 0 means all.
  i32 columns = 0, rows = 0;
  const void* pixels = nullptr;
};

}  // namespace pt

namespace puffer {

// Lengths are pixels from the top left corner, and colours are 0xRRGGBB. Later shapes lie on top.
class Canvas {
 public:
  PT_INLINE Canvas(pt::Shape* shapes, int capacity) : shapes_(shapes), capacity_(capacity) {}

  // The picture's size and colour: the first call of `draw`.
  PT_INLINE void background(float width, float height, u32 color) {
    add({pt::Shape::kBackground, color, 0, 0, width, height, 0, {}});
  }

  PT_INLINE void rectangle(float x, float y, float width, float height, u32 color) {
    add({pt::Shape::kRectangle, color, x, y, x + width, y + height, 0, {}});
  }

  PT_INLINE void circle(float x, float y, float radius, u32 color) {
    add({pt::Shape::kCircle, color, x, y, 0, 0, radius, {}});
  }

  PT_INLINE void line(float x, float y, float x2, float y2, float width, u32 color) {
    add({pt::Shape::kLine, color, x, y, x2, y2, width, {}});
  }

  // From its top left corner.
  PT_INLINE void text(float x, float y, float height, u32 color, const char* words) {
    write(pt::Shape::kText, x, y, height, color, words, nullptr);
  }

  // The words, then the number.
  PT_INLINE void text(float x, float y, float height, u32 color, const char* words, int number) {
    write(pt::Shape::kText, x, y, height, color, words, &number);
  }

  // Around its centre.
  PT_INLINE void number(float x, float y, float height, u32 color, int number) {
    write(pt::Shape::kCenteredText, x, y, height, color, "", &number);
  }

  // A picture from a file beside the header, stretched over a rectangle.
  PT_INLINE void image(float x, float y, float width, float height, const char* file) {
    image(x, y, width, height, file, 0, 0, 0, 0);
  }

  // Only the part of it that begins at (left, top). A negative length mirrors it.
  inline void image(float x, float y, float width, float height, const char* file, float left,
                    float top, float part_width, float part_height) {
    pt::Shape shape{pt::Shape::kImage,
                    0xFFFFFF,
                    left,
                    top,
                    part_width,
                    part_height,
                    0,
                    {},
                    0,
                    {x, y, x + width, y, x + width, y + height, x, y + height}};
    for (int i = 0; file[i] && i + 1 < int(sizeof shape.text); ++i) shape.text[i] = file[i];
    add(shape);
  }

  // Of shapes listed so far, including those that found no room.
  PT_INLINE int count() const { return count_; }

 private:
  PT_INLINE void add(const pt::Shape& shape) {
    if (count_ < capacity_) shapes_[count_] = shape;
    ++count_;
  }

  inline void write(pt::Shape::Kind kind, float x, float y, float height, u32 color,
                    const char* words, const int* number) {
    pt::Shape shape{kind, color, x, y, 0, 0, height, {}};
    constexpr int kRoomForNumber = 12;
    int length = 0;
    for (; words[length] && length < int(sizeof shape.text) - kRoomForNumber; ++length) {
      shape.text[length] = words[length];
    }
    if (number) {
      if (*number < 0) shape.text[length++] = '-';
      const i64 magnitude = *number < 0 ? -i64(*number) : *number;
      i64 place = 1;
      while (place * 10 <= magnitude) place *= 10;
      for (; place; place /= 10) shape.text[length++] = char('0' + magnitude / place % 10);
    }
    add(shape);
  }

  pt::Shape* shapes_;
  int capacity_;
  int count_ = 0;
};

}  // namespace puffer
