// Stands in for raylib 5.5, so that a game needs neither it nor a display. The names and the
// members of the structs are raylib's. drawing.cpp turns the 2-D calls into shapes of our canvas.
#pragma once
#define RAYLIB_H

#include <math.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>

#ifndef PI
#define PI 3.14159265358979323846f
#endif
#ifndef DEG2RAD
#define DEG2RAD (PI / 180.0f)
#endif
#ifndef RAD2DEG
#define RAD2DEG (180.0f / PI)
#endif
#define RL_MALLOC malloc
#define RL_CALLOC calloc
#define RL_REALLOC realloc
#define RL_FREE free
#ifdef __cplusplus
#define CLITERAL(type) type
extern "C" {
#else
#define CLITERAL(type) (type)
#endif

// clang-format off
#define PT_STRUCT(name, ...) typedef struct name { __VA_ARGS__; } name
PT_STRUCT(Vector2, float x, y);
PT_STRUCT(Vector3, float x, y, z);
PT_STRUCT(Vector4, float x, y, z, w);
typedef Vector4 Quaternion;
PT_STRUCT(Matrix, float m0, m4, m8, m12, m1, m5, m9, m13, m2, m6, m10, m14, m3, m7, m11, m15);
PT_STRUCT(Color, unsigned char r, g, b, a);
PT_STRUCT(Rectangle, float x, y, width, height);
PT_STRUCT(Image, void* data; int width, height, mipmaps, format);
PT_STRUCT(Texture, unsigned id; int width, height, mipmaps, format);
typedef Texture Texture2D, TextureCubemap;
PT_STRUCT(RenderTexture, unsigned id; Texture texture, depth);
typedef RenderTexture RenderTexture2D;
PT_STRUCT(GlyphInfo, int value, offsetX, offsetY, advanceX; Image image);
PT_STRUCT(Font, int baseSize, glyphCount, glyphPadding; Texture texture; Rectangle* recs;
          GlyphInfo* glyphs);
PT_STRUCT(Camera2D, Vector2 offset, target; float rotation, zoom);
PT_STRUCT(Camera3D, Vector3 position, target, up; float fovy; int projection);
typedef Camera3D Camera;
PT_STRUCT(Mesh, int vertexCount, triangleCount;
          float *vertices, *texcoords, *texcoords2, *normals, *tangents; unsigned char* colors;
          unsigned short* indices; float *animVertices, *animNormals; unsigned char* boneIds;
          float* boneWeights; Matrix* boneMatrices; int boneCount; unsigned vaoId, *vboId);
PT_STRUCT(Shader, unsigned id; int* locs);
PT_STRUCT(MaterialMap, Texture texture; Color color; float value);
PT_STRUCT(Material, Shader shader; MaterialMap* maps; float params[4]);
PT_STRUCT(Transform, Vector3 translation; Quaternion rotation; Vector3 scale);
PT_STRUCT(BoneInfo, char name[32]; int parent);
PT_STRUCT(Model, Matrix transform; int meshCount, materialCount; Mesh* meshes; Material* materials;
          int *meshMaterial, boneCount; BoneInfo* bones; Transform* bindPose);
PT_STRUCT(ModelAnimation, int boneCount, frameCount; BoneInfo* bones; Transform** framePoses;
          char name[32]);
PT_STRUCT(Ray, Vector3 position, direction);
PT_STRUCT(RayCollision, bool hit; float distance; Vector3 point, normal);
PT_STRUCT(BoundingBox, Vector3 min, max);
PT_STRUCT(Wave, unsigned frameCount, sampleRate, sampleSize, channels; void* data);
PT_STRUCT(AudioStream, void *buffer, *processor; unsigned sampleRate, sampleSize, channels);
PT_STRUCT(Sound, AudioStream stream; unsigned frameCount);
PT_STRUCT(Music, AudioStream stream; unsigned frameCount; bool looping; int ctxType; void* ctxData);
#undef PT_STRUCT

// Colours, constants, and the functions that do nothing here. From games/ocean/raylib.py.
#include "pt_raylib_names.h"

void InitWindow(int width, int height, const char* title), SetWindowSize(int width, int height),
    CloseWindow(void), SetTargetFPS(int rate), BeginDrawing(void), EndDrawing(void),
    ClearBackground(Color), BeginMode2D(Camera2D), EndMode2D(void),
    BeginTextureMode(RenderTexture), EndTextureMode(void),
    BeginScissorMode(int x, int y, int width, int height), EndScissorMode(void);
bool IsWindowReady(void), FileExists(const char*);
int GetScreenWidth(void), GetScreenHeight(void), GetFPS(void), GetRandomValue(int low, int high);
#define GetRenderWidth GetScreenWidth
#define GetRenderHeight GetScreenHeight
#define GetMonitorWidth(monitor) 1920
#define GetMonitorHeight(monitor) 1080
#define SetRandomSeed srand
float GetFrameTime(void);
double GetTime(void);
Vector2 GetWorldToScreen2D(Vector2, Camera2D), GetScreenToWorld2D(Vector2, Camera2D);

void DrawPixel(int x, int y, Color), DrawPixelV(Vector2, Color),
    DrawLine(int x, int y, int x2, int y2, Color), DrawLineV(Vector2, Vector2, Color),
    DrawLineEx(Vector2, Vector2, float width, Color), DrawLineStrip(const Vector2*, int, Color),
    DrawLineBezier(Vector2, Vector2, float width, Color),
    DrawSplineLinear(const Vector2*, int, float width, Color),
    DrawSplineBasis(const Vector2*, int, float width, Color),
    DrawCircle(int x, int y, float radius, Color), DrawCircleV(Vector2, float radius, Color),
    DrawCircleGradient(int x, int y, float radius, Color inner, Color outer),
    DrawCircleLines(int x, int y, float radius, Color), DrawCircleLinesV(Vector2, float, Color),
    DrawCircleSector(Vector2, float radius, float from, float to, int, Color),
    DrawCircleSectorLines(Vector2, float radius, float from, float to, int, Color),
    DrawRing(Vector2, float inner, float outer, float from, float to, int, Color),
    DrawRingLines(Vector2, float inner, float outer, float from, float to, int, Color),
    DrawEllipse(int x, int y, float, float, Color), DrawEllipseLines(int, int, float, float, Color),
    DrawRectangle(int x, int y, int width, int height, Color),
    DrawRectangleV(Vector2, Vector2 size, Color), DrawRectangleRec(Rectangle, Color),
    DrawRectanglePro(Rectangle, Vector2 origin, float degrees, Color),
    DrawRectangleGradientV(int x, int y, int width, int height, Color top, Color bottom),
    DrawRectangleGradientH(int x, int y, int width, int height, Color left, Color right),
    DrawRectangleLines(int x, int y, int width, int height, Color),
    DrawRectangleLinesEx(Rectangle, float width, Color),
    DrawRectangleRounded(Rectangle, float roundness, int, Color),
    DrawRectangleRoundedLines(Rectangle, float roundness, int, Color),
    DrawRectangleRoundedLinesEx(Rectangle, float roundness, int, float width, Color),
    DrawTriangle(Vector2, Vector2, Vector2, Color),
    DrawTriangleLines(Vector2, Vector2, Vector2, Color),
    DrawTriangleFan(const Vector2*, int, Color), DrawTriangleStrip(const Vector2*, int, Color),
    DrawPoly(Vector2, int sides, float radius, float degrees, Color),
    DrawPolyLines(Vector2, int sides, float radius, float degrees, Color),
    DrawPolyLinesEx(Vector2, int sides, float radius, float degrees, float width, Color),
    DrawText(const char*, int x, int y, int size, Color),
    DrawTextEx(Font, const char*, Vector2, float size, float spacing, Color),
    DrawTexture(Texture, int x, int y, Color), DrawTextureV(Texture, Vector2, Color),
    DrawTextureEx(Texture, Vector2, float degrees, float scale, Color),
    DrawTextureRec(Texture, Rectangle source, Vector2, Color),
    DrawTexturePro(Texture, Rectangle source, Rectangle, Vector2 origin, float degrees, Color);
int MeasureText(const char*, int size);
Vector2 MeasureTextEx(Font, const char*, float size, float spacing),
    GetSplinePointBezierQuad(Vector2, Vector2 control, Vector2, float share);
const char* TextFormat(const char* format, ...);

Image LoadImage(const char* file), LoadImageFromTexture(Texture), ImageCopy(Image),
    GenImageColor(int width, int height, Color),
    GenImageChecked(int width, int height, int check_width, int check_height, Color, Color);
Color *LoadImageColors(Image), GetImageColor(Image, int x, int y);
Texture LoadTexture(const char* file), LoadTextureFromImage(Image);
Shader LoadShader(const char* vertex, const char* fragment);
#define LoadShaderFromMemory LoadShader
RenderTexture LoadRenderTexture(int width, int height);
void ImageDrawPixel(Image*, int x, int y, Color), UnloadImage(Image), UnloadImageColors(Color*),
    UpdateTexture(Texture, const void* pixels), UnloadTexture(Texture),
    UnloadRenderTexture(RenderTexture);

Color Fade(Color, float alpha), ColorAlpha(Color, float alpha), GetColor(unsigned rgba),
    ColorFromHSV(float hue, float saturation, float value), ColorBrightness(Color, float),
    ColorLerp(Color, Color, float share), ColorTint(Color, Color);
bool CheckCollisionRecs(Rectangle, Rectangle), CheckCollisionPointRec(Vector2, Rectangle),
    CheckCollisionCircles(Vector2, float, Vector2, float),
    CheckCollisionPointCircle(Vector2, Vector2, float),
    CheckCollisionCircleRec(Vector2, float, Rectangle);
// clang-format on

#ifdef __cplusplus
}
#endif
