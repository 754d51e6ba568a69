// The functions of include/raylib.h. A frame is a list of shapes, which the trainer paints.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>
#include <vector>

#include "game/canvas.h"
#include "raymath.h"
#include "rlgl.h"
#include "runtime.h"

namespace pt {
namespace {

constexpr int kRound = 32;            // corners of a whole circle
constexpr int kBands = 16;            // of a gradient
constexpr float kLetterWidth = 0.5f;  // of its height, on average in the trainer's font
constexpr int kRgba = PIXELFORMAT_UNCOMPRESSED_R8G8B8A8;

// Mirrored in puffer_train/games/ocean/raylib.py.
struct Painter {
  // Calls `pt_ocean_new_image`, unless the file is no picture.
  void (*load)(const char* path, Image* image);
  void (*paint)(const Shape* shapes, int count, Color* pixels, int width, int height);
};

struct Picture {
  std::vector<Color> pixels;
  int width = 0, height = 0;
};

struct Window {
  Painter painter{};
  bool ready = false, rendering = false;
  int width = 0, height = 0, rate = 60, frames = 0;
  std::vector<Shape> screen, finished, off_screen;
  unsigned target = 0;               // a texture, or 0 for the screen
  std::vector<Picture> textures{1};  // by id
  std::vector<unsigned> unloaded;    // whose pixels a shape of this frame may still point to
  std::vector<Matrix> transforms{MatrixIdentity()};
} window;

Vector2 placed(Vector2 point) {
  const Vector3 moved = Vector3Transform({point.x, point.y, 0}, window.transforms.back());
  return {moved.x, moved.y};
}

float scaled(float length) { return Vector2Distance(placed({length, 0}), placed({0, 0})); }

void transform(Matrix first) {
  window.transforms.back() = MatrixMultiply(first, window.transforms.back());
}

Shape shape_of(Shape::Kind kind, Color color, Vector2 from = {}, Vector2 to = {}, float size = 0) {
  Shape shape{kind, u32(color.r << 16 | color.g << 8 | color.b), from.x, from.y, to.x, to.y, size};
  shape.transparency = 1 - color.a / 255.f;
  return shape;
}

void add(const Shape& shape) {
  if (window.rendering) (window.target ? window.off_screen : window.screen).push_back(shape);
}

Shape quad_of(Shape::Kind kind, std::initializer_list<Vector2> corners, Color color) {
  Shape shape = shape_of(kind, color);
  float* place = shape.corners;
  for (const Vector2 corner : corners) *place++ = placed(corner).x, *place++ = placed(corner).y;
  return shape;
}

void quad(Vector2 a, Vector2 b, Vector2 c, Vector2 d, Color color) {
  add(quad_of(Shape::kQuad, {a, b, c, d}, color));
}

Shape turned(Shape::Kind kind, Rectangle box, Vector2 origin, float degrees, Color color) {
  const auto corner = [&](float right, float down) {
    const Vector2 own{right * box.width - origin.x, down * box.height - origin.y};
    return Vector2Add({box.x, box.y}, Vector2Rotate(own, degrees * DEG2RAD));
  };
  return quad_of(kind, {corner(0, 0), corner(1, 0), corner(1, 1), corner(0, 1)}, color);
}

using Path = std::vector<Vector2>;

Path arc(Vector2 center, Vector2 radii, float from = 0, float to = 360, int sides = kRound) {
  Path points;
  for (int i = 0; i <= sides; ++i) {
    const Vector2 way = Vector2Rotate({1, 0}, Lerp(from, to, float(i) / sides) * DEG2RAD);
    points.push_back(Vector2Add(center, Vector2Multiply(way, radii)));
  }
  return points;
}

Path rounded(Rectangle box, float roundness) {
  const float r = Clamp(roundness, 0, 1) * std::min(box.width, box.height) / 2;
  Path points;
  for (int corner = 0; corner < 4; ++corner) {
    const Vector2 center{box.x + (corner % 3 ? r : box.width - r),
                         box.y + (corner < 2 ? box.height - r : r)};
    for (Vector2 point : arc(center, {r, r}, 90.f * corner, 90.f * corner + 90, kRound / 4)) {
      points.push_back(point);
    }
  }
  points.push_back(points[0]);
  return points;
}

void stroke(const Path& path, float width, Color color) {
  DrawSplineLinear(path.data(), int(path.size()), width, color);
}

void fill(const Path& path, Color color) { DrawTriangleFan(path.data(), int(path.size()), color); }

Vector2 at(int x, int y) { return {float(x), float(y)}; }
Rectangle box_at(int x, int y, int width, int height) {
  return {float(x), float(y), float(width), float(height)};
}

Picture& picture_of(Texture texture) {
  return window.textures[texture.id < window.textures.size() ? texture.id : 0];
}

Image image_of(const void* pixels, int width, int height) {
  Image image = GenImageColor(width, height, BLANK);
  if (pixels) std::memcpy(image.data, pixels, sizeof(Color) * image.width * image.height);
  return image;
}

template <class Mix>
Color mixed(Color a, Color b, Mix mix) {
  const auto of = [&](float x, float y) { return (unsigned char)Clamp(mix(x, y), 0, 255); };
  return {of(a.r, b.r), of(a.g, b.g), of(a.b, b.b), of(a.a, b.a)};
}

Matrix view_of(Camera2D camera) {
  Matrix view = MatrixTranslate(-camera.target.x, -camera.target.y, 0);
  view = MatrixMultiply(view, MatrixScale(camera.zoom, camera.zoom, 1));
  view = MatrixMultiply(view, MatrixRotateZ(camera.rotation * DEG2RAD));
  return MatrixMultiply(view, MatrixTranslate(camera.offset.x, camera.offset.y, 0));
}

}  // namespace
}  // namespace pt

using namespace pt;

PT_EXPORT void pt_ocean_set_painter(const Painter* painter) { window.painter = *painter; }

PT_EXPORT void pt_ocean_new_image(Image* image, const void* pixels, int width, int height) {
  *image = image_of(pixels, width, height);
}

PT_EXPORT void pt_ocean_begin_frame() {
  for (const unsigned id : window.unloaded) window.textures[id] = {};
  window.unloaded.clear(), window.screen.clear(), window.finished.clear();
  window.rendering = true, window.target = 0;
}

// The shapes of the last picture that the game finished. `sizes` gets their count, the window's
// width and height, and the frame rate.
PT_EXPORT const Shape* pt_ocean_end_frame(int* sizes) {
  window.rendering = false;
  sizes[0] = int(window.finished.size()), sizes[1] = window.width, sizes[2] = window.height;
  sizes[3] = window.rate;
  return window.finished.data();
}

extern "C" void pt_cannot_draw(const char* function, const char* what) {
  if (window.rendering) give_up("%s, which it does with %s", what, function);
}

void InitWindow(int width, int height, const char*) {
  window.ready = true;
  SetWindowSize(width, height);
}
void SetWindowSize(int width, int height) { window.width = width, window.height = height; }
void CloseWindow() { window.ready = false; }
bool IsWindowReady() { return window.ready; }
int GetScreenWidth() { return window.width; }
int GetScreenHeight() { return window.height; }
void SetTargetFPS(int rate) { window.rate = rate > 0 ? rate : 60; }
int GetFPS() { return window.rate; }
float GetFrameTime() { return 1.f / window.rate; }
double GetTime() { return double(window.frames) / window.rate; }

void BeginDrawing() { window.transforms = {MatrixIdentity()}; }
void EndDrawing() {
  window.finished.swap(window.screen);
  window.screen.clear();
  ++window.frames;
}
void ClearBackground(Color color) { add(shape_of(Shape::kBackground, color)); }
void BeginMode2D(Camera2D camera) { window.transforms.back() = view_of(camera); }
void EndMode2D() { window.transforms.back() = MatrixIdentity(); }
void BeginScissorMode(int x, int y, int width, int height) {
  add(shape_of(Shape::kClip, WHITE, at(x, y), at(x + width, y + height)));
}
void EndScissorMode() { add(shape_of(Shape::kEndOfClip, WHITE)); }

void BeginTextureMode(RenderTexture target) { window.target = target.texture.id; }
void EndTextureMode() {
  Picture& picture = picture_of({std::exchange(window.target, 0), 0, 0, 0, 0});
  if (window.painter.paint && !picture.pixels.empty() && !window.off_screen.empty()) {
    window.painter.paint(window.off_screen.data(), int(window.off_screen.size()),
                         picture.pixels.data(), picture.width, picture.height);
  }
  window.off_screen.clear();
}

Vector2 GetWorldToScreen2D(Vector2 point, Camera2D camera) {
  const Vector3 moved = Vector3Transform({point.x, point.y, 0}, view_of(camera));
  return {moved.x, moved.y};
}
Vector2 GetScreenToWorld2D(Vector2 point, Camera2D camera) {
  return GetWorldToScreen2D(point,
                            {camera.target, camera.offset, -camera.rotation, 1 / camera.zoom});
}

void rlPushMatrix() { window.transforms.push_back(window.transforms.back()); }
void rlPopMatrix() {
  if (window.transforms.size() > 1) window.transforms.pop_back();
}
void rlTranslatef(float x, float y, float z) { transform(MatrixTranslate(x, y, z)); }
void rlScalef(float x, float y, float z) { transform(MatrixScale(x, y, z)); }
void rlRotatef(float degrees, float x, float y, float z) {
  transform(MatrixRotate({x, y, z}, degrees * DEG2RAD));
}

// Lines.
void DrawLineEx(Vector2 a, Vector2 b, float width, Color color) {
  add(shape_of(Shape::kLine, color, placed(a), placed(b), scaled(width)));
}
void DrawLineV(Vector2 a, Vector2 b, Color color) { DrawLineEx(a, b, 0, color); }
void DrawLine(int x, int y, int x2, int y2, Color color) { DrawLineV(at(x, y), at(x2, y2), color); }
void DrawSplineLinear(const Vector2* points, int count, float width, Color color) {
  for (int i = 1; i < count; ++i) DrawLineEx(points[i - 1], points[i], width, color);
}
void DrawLineStrip(const Vector2* points, int count, Color color) {
  DrawSplineLinear(points, count, 0, color);
}
void DrawLineBezier(Vector2 a, Vector2 b, float width, Color color) {
  Path path;
  for (float t = 0; t <= 1; t += 1.f / kBands) {
    path.push_back({Lerp(a.x, b.x, t), Lerp(a.y, b.y, t * t * (3 - 2 * t))});
  }
  stroke(path, width, color);
}
Vector2 GetSplinePointBezierQuad(Vector2 a, Vector2 b, Vector2 c, float t) {
  return Vector2Lerp(Vector2Lerp(a, b, t), Vector2Lerp(b, c, t), t);
}
void DrawSplineBasis(const Vector2* p, int count, float width, Color color) {
  Path path;
  for (int i = 0; i + 3 < count; ++i) {
    for (float t = 0; t <= 1; t += 0.25f) {  // by de Boor's rule
      const auto first = [&](int k) {
        return Vector2Lerp(p[i + k], p[i + k + 1], (t + 2 - k) / 3);
      };
      const auto then = [&](int k) { return Vector2Lerp(first(k), first(k + 1), (t + 1 - k) / 2); };
      path.push_back(Vector2Lerp(then(0), then(1), t));
    }
  }
  stroke(path, width, color);
}

// Round shapes.
void DrawCircleV(Vector2 center, float radius, Color color) {
  add(shape_of(Shape::kCircle, color, placed(center), {}, scaled(radius)));
}
void DrawCircle(int x, int y, float radius, Color color) { DrawCircleV(at(x, y), radius, color); }
void DrawCircleGradient(int x, int y, float radius, Color inner, Color outer) {
  for (int band = 0; band < kBands; ++band) {
    const Color color = ColorLerp(inner, outer, (band + 0.5f) / kBands);
    DrawRing(at(x, y), radius * band / kBands, radius * (band + 1) / kBands, 0, 360, 0, color);
  }
}
void DrawCircleLinesV(Vector2 center, float r, Color color) {
  stroke(arc(center, {r, r}), 0, color);
}
void DrawCircleLines(int x, int y, float r, Color color) { DrawCircleLinesV(at(x, y), r, color); }
void DrawEllipse(int x, int y, float a, float b, Color color) {
  fill(arc(at(x, y), {a, b}), color);
}
void DrawEllipseLines(int x, int y, float a, float b, Color color) {
  stroke(arc(at(x, y), {a, b}), 0, color);
}
void DrawRing(Vector2 center, float inner, float outer, float from, float to, int, Color color) {
  const Path a = arc(center, {inner, inner}, from, to), b = arc(center, {outer, outer}, from, to);
  for (int i = 0; i < kRound; ++i) quad(a[i], b[i], b[i + 1], a[i + 1], color);
}
void DrawRingLines(Vector2 center, float inner, float outer, float from, float to, int,
                   Color color) {
  Path path = arc(center, {outer, outer}, from, to);
  for (Vector2 point : arc(center, {inner, inner}, to, from)) path.push_back(point);
  path.push_back(path[0]);
  stroke(path, 0, color);
}
void DrawCircleSector(Vector2 center, float radius, float from, float to, int, Color color) {
  DrawRing(center, 0, radius, from, to, 0, color);
}
void DrawCircleSectorLines(Vector2 center, float radius, float from, float to, int, Color color) {
  DrawRingLines(center, 0, radius, from, to, 0, color);
}

// Rectangles and polygons.
void DrawRectanglePro(Rectangle box, Vector2 origin, float degrees, Color color) {
  add(turned(Shape::kQuad, box, origin, degrees, color));
}
void DrawRectangleRec(Rectangle box, Color color) { DrawRectanglePro(box, {}, 0, color); }
void DrawRectangleV(Vector2 a, Vector2 size, Color color) {
  DrawRectangleRec({a.x, a.y, size.x, size.y}, color);
}
void DrawRectangle(int x, int y, int width, int height, Color color) {
  DrawRectangleRec(box_at(x, y, width, height), color);
}
void DrawPixelV(Vector2 point, Color color) { DrawRectangleV(point, {1, 1}, color); }
void DrawPixel(int x, int y, Color color) { DrawPixelV(at(x, y), color); }
void DrawRectangleGradientV(int x, int y, int width, int height, Color a, Color b) {
  for (int i = 0; i < height; ++i)
    DrawRectangle(x, y + i, width, 1, ColorLerp(a, b, 1.f * i / height));
}
void DrawRectangleGradientH(int x, int y, int width, int height, Color a, Color b) {
  for (int i = 0; i < width; ++i)
    DrawRectangle(x + i, y, 1, height, ColorLerp(a, b, 1.f * i / width));
}
void DrawRectangleLinesEx(Rectangle box, float width, Color color) {
  for (const float far : {0.f, 1.f}) {
    const float x = box.x + far * (box.width - width), y = box.y + far * (box.height - width);
    DrawRectangleRec({box.x, y, box.width, width}, color);
    DrawRectangleRec({x, box.y + width, width, box.height - 2 * width}, color);
  }
}
void DrawRectangleLines(int x, int y, int width, int height, Color color) {
  DrawRectangleLinesEx(box_at(x, y, width, height), 1, color);
}
void DrawRectangleRounded(Rectangle box, float roundness, int, Color color) {
  fill(rounded(box, roundness), color);
}
void DrawRectangleRoundedLinesEx(Rectangle box, float roundness, int, float width, Color color) {
  stroke(rounded(box, roundness), width, color);
}
void DrawRectangleRoundedLines(Rectangle box, float roundness, int, Color color) {
  stroke(rounded(box, roundness), 0, color);
}
void DrawTriangle(Vector2 a, Vector2 b, Vector2 c, Color color) { quad(a, b, c, c, color); }
void DrawTriangleLines(Vector2 a, Vector2 b, Vector2 c, Color color) {
  stroke({a, b, c, a}, 0, color);
}
void DrawTriangleFan(const Vector2* p, int count, Color color) {
  for (int i = 2; i < count; ++i) DrawTriangle(p[0], p[i - 1], p[i], color);
}
void DrawTriangleStrip(const Vector2* p, int count, Color color) {
  for (int i = 2; i < count; ++i) DrawTriangle(p[i - 2], p[i - 1], p[i], color);
}
void DrawPoly(Vector2 center, int sides, float r, float degrees, Color color) {
  fill(arc(center, {r, r}, degrees, degrees + 360, std::max(sides, 3)), color);
}
void DrawPolyLinesEx(Vector2 center, int sides, float r, float degrees, float width, Color color) {
  stroke(arc(center, {r, r}, degrees, degrees + 360, std::max(sides, 3)), width, color);
}
void DrawPolyLines(Vector2 center, int sides, float r, float degrees, Color color) {
  DrawPolyLinesEx(center, sides, r, degrees, 0, color);
}

// Text, all in the trainer's font.
void DrawTextEx(Font, const char* text, Vector2 place, float size, float, Color color) {
  for (; text && *text; place.y += size + 2) {
    const size_t length = std::strcspn(text, "\n");
    Shape shape = shape_of(Shape::kText, color, placed(place), {}, scaled(size));
    std::memcpy(shape.text, text, std::min(length, sizeof shape.text - 1));
    add(shape);
    text += length + (text[length] != 0);
  }
}
void DrawText(const char* text, int x, int y, int size, Color color) {
  DrawTextEx({}, text, at(x, y), float(std::max(size, 10)), 0, color);
}
Vector2 MeasureTextEx(Font, const char* text, float size, float) {
  return {kLetterWidth * size * (text ? std::strlen(text) : 0), size};
}
int MeasureText(const char* text, int size) { return int(MeasureTextEx({}, text, size, 0).x); }
const char* TextFormat(const char* format, ...) {
  thread_local char texts[4][1024];  // so many results may be in use at once
  thread_local int turn;
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(texts[turn = (turn + 1) % 4], sizeof texts[0], format, arguments);
  va_end(arguments);
  return texts[turn];
}

// Images and textures, all with four bytes to a pixel.
Image GenImageChecked(int width, int height, int across, int down, Color even, Color odd) {
  width = std::max(width, 0), height = std::max(height, 0);
  Color* const pixels = static_cast<Color*>(malloc(sizeof(Color) * width * height));
  for (int i = 0; i < width * height; ++i) {
    pixels[i] = (i % width / std::max(across, 1) + i / width / std::max(down, 1)) % 2 ? odd : even;
  }
  return {pixels, width, height, 1, kRgba};
}
Image GenImageColor(int width, int height, Color color) {
  return GenImageChecked(width, height, 1, 1, color, color);
}
Image LoadImage(const char* file) {
  Image image{};
  if (window.painter.load) window.painter.load(from_root(file), &image);
  return image;
}
Image ImageCopy(Image image) { return image_of(image.data, image.width, image.height); }
Image LoadImageFromTexture(Texture texture) {
  const Picture& picture = picture_of(texture);
  return image_of(picture.pixels.data(), picture.width, picture.height);
}
Color* LoadImageColors(Image image) { return static_cast<Color*>(ImageCopy(image).data); }
Color GetImageColor(Image image, int x, int y) {
  const bool inside = CheckCollisionPointRec(at(x, y), box_at(0, 0, image.width, image.height));
  return inside ? static_cast<Color*>(image.data)[y * image.width + x] : BLANK;
}
void ImageDrawPixel(Image* image, int x, int y, Color color) {
  if (!CheckCollisionPointRec(at(x, y), box_at(0, 0, image->width, image->height))) return;
  static_cast<Color*>(image->data)[y * image->width + x] = color;
}
void UnloadImage(Image image) { free(image.data); }
void UnloadImageColors(Color* colors) { free(colors); }

RenderTexture LoadRenderTexture(int width, int height) {
  if (width < 1 || height < 1) return {};
  const unsigned id = unsigned(window.textures.size());
  window.textures.push_back({std::vector<Color>(size_t(width) * height), width, height});
  return {id, {id, width, height, 1, kRgba}, {}};
}
Texture LoadTextureFromImage(Image image) {
  if (image.data && image.format != kRgba) {
    pt_cannot_draw("LoadTextureFromImage", "makes a texture whose pixels are not RGBA bytes");
    return {};
  }
  const Texture texture = LoadRenderTexture(image.width, image.height).texture;
  UpdateTexture(texture, image.data);
  return texture;
}
Texture LoadTexture(const char* file) {
  const Image image = LoadImage(file);
  const Texture texture = LoadTextureFromImage(image);
  UnloadImage(image);
  return texture;
}
void UpdateTexture(Texture texture, const void* pixels) {
  auto& own = picture_of(texture).pixels;
  if (pixels) std::copy_n(static_cast<const Color*>(pixels), own.size(), own.begin());
}
void UnloadTexture(Texture texture) {
  if (picture_of(texture).width) window.unloaded.push_back(texture.id);
}
void UnloadRenderTexture(RenderTexture target) { UnloadTexture(target.texture); }

void DrawTexturePro(Texture texture, Rectangle source, Rectangle box, Vector2 origin, float degrees,
                    Color tint) {
  const Picture& picture = picture_of(texture);
  if (picture.pixels.empty()) return;
  box.width = std::abs(box.width), box.height = std::abs(box.height);
  Shape shape = turned(Shape::kImage, box, origin, degrees, tint);
  shape.pixels = picture.pixels.data(), shape.columns = picture.width, shape.rows = picture.height;
  shape.x = source.x, shape.y = source.y, shape.x2 = source.width, shape.y2 = source.height;
  add(shape);
}
void DrawTextureRec(Texture texture, Rectangle source, Vector2 place, Color tint) {
  DrawTexturePro(texture, source, {place.x, place.y, source.width, source.height}, {}, 0, tint);
}
void DrawTextureEx(Texture texture, Vector2 place, float degrees, float scale, Color tint) {
  const Rectangle box{place.x, place.y, texture.width * scale, texture.height * scale};
  DrawTexturePro(texture, box_at(0, 0, texture.width, texture.height), box, {}, degrees, tint);
}
void DrawTextureV(Texture texture, Vector2 place, Color tint) {
  DrawTextureEx(texture, place, 0, 1, tint);
}
void DrawTexture(Texture texture, int x, int y, Color tint) {
  DrawTextureV(texture, at(x, y), tint);
}

Shader LoadShader(const char*, const char*) {
  static int locations[32];  // which a game fills in
  return {0, locations};
}

// Colours.
Color Fade(Color c, float alpha) {
  return {c.r, c.g, c.b, (unsigned char)(255 * Clamp(alpha, 0, 1))};
}
Color ColorAlpha(Color color, float alpha) { return Fade(color, alpha); }
Color GetColor(unsigned rgba) { return {u8(rgba >> 24), u8(rgba >> 16), u8(rgba >> 8), u8(rgba)}; }
Color ColorLerp(Color a, Color b, float share) {
  return mixed(a, b, [&](float x, float y) { return Lerp(x, y, Clamp(share, 0, 1)); });
}
Color ColorTint(Color a, Color b) {
  return mixed(a, b, [](float x, float y) { return x * y / 255; });
}
Color ColorBrightness(Color color, float change) {
  const u8 end = change < 0 ? 0 : 255;
  return ColorLerp(color, {end, end, end, color.a}, std::abs(change));
}
Color ColorFromHSV(float hue, float saturation, float value) {
  const auto primary = [&](float own_hue) {
    const float away = std::abs(Wrap(hue - own_hue, -180, 180)) / 60;
    return u8(255 * value * (1 - saturation * Clamp(away - 1, 0, 1)));
  };
  return {primary(0), primary(120), primary(240), 255};
}

// What a game's rules may use too.
bool FileExists(const char* path) {
  FILE* const file = fopen(path, "rb");
  if (file) fclose(file);
  return file;
}
int GetRandomValue(int a, int b) { return std::min(a, b) + rand() % (std::abs(b - a) + 1); }
bool CheckCollisionRecs(Rectangle a, Rectangle b) {
  return a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
}
bool CheckCollisionPointRec(Vector2 p, Rectangle box) {
  return box.x <= p.x && p.x < box.x + box.width && box.y <= p.y && p.y < box.y + box.height;
}
bool CheckCollisionPointCircle(Vector2 point, Vector2 center, float radius) {
  return Vector2DistanceSqr(point, center) <= radius * radius;
}
bool CheckCollisionCircles(Vector2 a, float radius, Vector2 b, float other_radius) {
  return CheckCollisionPointCircle(a, b, radius + other_radius);
}
bool CheckCollisionCircleRec(Vector2 center, float radius, Rectangle box) {
  const Vector2 nearest =
      Vector2Clamp(center, {box.x, box.y}, {box.x + box.width, box.y + box.height});
  return CheckCollisionPointCircle(nearest, center, radius);
}
