// Stands in for raylib's header of this name, with its more common functions.
#pragma once
#define RAYMATH_H

#include "raylib.h"

#ifndef EPSILON
#define EPSILON 0.000001f
#endif

// clang-format off
#define PT_IS(type, signature, ...) static inline type signature { return __VA_ARGS__; }
#define PT_MAKES(type, signature, ...) PT_IS(type, signature, CLITERAL(type){__VA_ARGS__})

PT_IS(float, Clamp(float x, float low, float high), fminf(fmaxf(x, low), high))
PT_IS(float, Lerp(float a, float b, float share), a + share * (b - a))
PT_IS(float, Normalize(float x, float a, float b), (x - a) / (b - a))
PT_IS(float, Remap(float x, float a, float b, float c, float d), Lerp(c, d, Normalize(x, a, b)))
PT_IS(float, Wrap(float x, float a, float b), x - (b - a) * floorf(Normalize(x, a, b)))

// What vectors of either length have. EACH(f) lists f of each member's name.
#define PT_VECTOR(V, EACH, SUM)                                                                    \
  PT_MAKES(V, V##Zero(void), EACH(PT_ZERO))                                                        \
  PT_MAKES(V, V##One(void), EACH(PT_ONE))                                                          \
  PT_MAKES(V, V##Add(V a, V b), EACH(PT_PLUS))                                                     \
  PT_MAKES(V, V##Subtract(V a, V b), EACH(PT_MINUS))                                               \
  PT_MAKES(V, V##Multiply(V a, V b), EACH(PT_TIMES))                                               \
  PT_MAKES(V, V##Divide(V a, V b), EACH(PT_OVER))                                                  \
  PT_MAKES(V, V##Min(V a, V b), EACH(PT_LESSER))                                                   \
  PT_MAKES(V, V##Max(V a, V b), EACH(PT_GREATER))                                                  \
  PT_MAKES(V, V##Scale(V a, float k), EACH(PT_SCALED))                                             \
  PT_IS(V, V##AddValue(V a, float k), V##Add(a, V##Scale(V##One(), k)))                            \
  PT_IS(V, V##SubtractValue(V a, float k), V##AddValue(a, -k))                                     \
  PT_IS(V, V##Negate(V a), V##Scale(a, -1))                                                        \
  PT_IS(V, V##Clamp(V a, V low, V high), V##Min(V##Max(a, low), high))                             \
  PT_IS(V, V##Lerp(V a, V b, float share), V##Add(a, V##Scale(V##Subtract(b, a), share)))          \
  PT_IS(float, V##DotProduct(V a, V b), SUM)                                                       \
  PT_IS(float, V##LengthSqr(V a), V##DotProduct(a, a))                                             \
  PT_IS(float, V##Length(V a), sqrtf(V##LengthSqr(a)))                                             \
  PT_IS(float, V##DistanceSqr(V a, V b), V##LengthSqr(V##Subtract(a, b)))                          \
  PT_IS(float, V##Distance(V a, V b), sqrtf(V##DistanceSqr(a, b)))                                 \
  PT_IS(V, V##Normalize(V a), V##Length(a) > 0 ? V##Scale(a, 1 / V##Length(a)) : a)                \
  PT_IS(V, V##Reflect(V a, V n), V##Subtract(a, V##Scale(n, 2 * V##DotProduct(a, n))))             \
  PT_IS(V, V##ClampValue(V a, float low, float high),                                              \
        V##Scale(V##Normalize(a), Clamp(V##Length(a), low, high)))                                 \
  PT_IS(V, V##MoveTowards(V a, V b, float most),                                                   \
        V##Distance(a, b) <= most ? b : V##Add(a, V##Scale(V##Normalize(V##Subtract(b, a)), most)))
#define PT_ZERO(i) 0
#define PT_ONE(i) 1
#define PT_PLUS(i) a.i + b.i
#define PT_MINUS(i) a.i - b.i
#define PT_TIMES(i) a.i * b.i
#define PT_OVER(i) a.i / b.i
#define PT_LESSER(i) fminf(a.i, b.i)
#define PT_GREATER(i) fmaxf(a.i, b.i)
#define PT_SCALED(i) a.i * k
#define PT_XY(f) f(x), f(y)
#define PT_XYZ(f) f(x), f(y), f(z)
#define PT_XYZW(f) f(x), f(y), f(z), f(w)
PT_VECTOR(Vector2, PT_XY, a.x * b.x + a.y * b.y)
PT_VECTOR(Vector3, PT_XYZ, a.x * b.x + a.y * b.y + a.z * b.z)
PT_VECTOR(Vector4, PT_XYZW, a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w)

PT_IS(float, Vector2Angle(Vector2 a, Vector2 b),
      atan2f(a.x * b.y - a.y * b.x, Vector2DotProduct(a, b)))
PT_MAKES(Vector2, Vector2Rotate(Vector2 a, float t),
         a.x * cosf(t) - a.y * sinf(t), a.x * sinf(t) + a.y * cosf(t))
PT_MAKES(Vector3, Vector3CrossProduct(Vector3 a, Vector3 b),
         a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x)
PT_IS(float, Vector3Angle(Vector3 a, Vector3 b),
      atan2f(Vector3Length(Vector3CrossProduct(a, b)), Vector3DotProduct(a, b)))
PT_MAKES(Vector3, Vector3Transform(Vector3 a, Matrix m),
         m.m0 * a.x + m.m4 * a.y + m.m8 * a.z + m.m12, m.m1 * a.x + m.m5 * a.y + m.m9 * a.z + m.m13,
         m.m2 * a.x + m.m6 * a.y + m.m10 * a.z + m.m14)

PT_MAKES(Quaternion, pt_quaternion(Vector3 v, float w), v.x, v.y, v.z, w)
PT_MAKES(Vector3, pt_vector(float x, float y, float z), x, y, z)
PT_MAKES(Quaternion, QuaternionIdentity(void), 0, 0, 0, 1)
PT_IS(Quaternion, QuaternionNormalize(Quaternion q), Vector4Normalize(q))
PT_MAKES(Quaternion, pt_conjugate(Quaternion q), -q.x, -q.y, -q.z, q.w)
PT_IS(Quaternion, QuaternionInvert(Quaternion q),
      Vector4Scale(pt_conjugate(q), 1 / Vector4LengthSqr(q)))
PT_MAKES(Quaternion, QuaternionMultiply(Quaternion a, Quaternion b),
         a.w * b.x + a.x * b.w + a.y * b.z - a.z * b.y, a.w * b.y + a.y * b.w + a.z * b.x - a.x * b.z,
         a.w * b.z + a.z * b.w + a.x * b.y - a.y * b.x, a.w * b.w - a.x * b.x - a.y * b.y - a.z * b.z)
PT_IS(Quaternion, QuaternionFromAxisAngle(Vector3 axis, float t),
      Vector3Length(axis) > 0
          ? pt_quaternion(Vector3Scale(Vector3Normalize(axis), sinf(t / 2)), cosf(t / 2))
          : QuaternionIdentity())
PT_IS(Quaternion, QuaternionFromVector3ToVector3(Vector3 a, Vector3 b),
      QuaternionNormalize(pt_quaternion(Vector3CrossProduct(a, b), 1 + Vector3DotProduct(a, b))))
static inline Vector3 Vector3RotateByQuaternion(Vector3 a, Quaternion q) {
  q = QuaternionMultiply(QuaternionMultiply(q, pt_quaternion(a, 0)), pt_conjugate(q));
  return pt_vector(q.x, q.y, q.z);
}
PT_IS(Vector3, Vector3RotateByAxisAngle(Vector3 a, Vector3 axis, float t),
      Vector3RotateByQuaternion(a, QuaternionFromAxisAngle(axis, t)))

PT_MAKES(Matrix, pt_of_columns(Vector3 a, Vector3 b, Vector3 c),
         a.x, b.x, c.x, 0, a.y, b.y, c.y, 0, a.z, b.z, c.z, 0, 0, 0, 0, 1)
PT_MAKES(Matrix, MatrixScale(float x, float y, float z), x, 0, 0, 0, 0, y, 0, 0, 0, 0, z, 0, 0, 0, 0, 1)
PT_MAKES(Matrix, MatrixTranslate(float x, float y, float z), 1, 0, 0, x, 0, 1, 0, y, 0, 0, 1, z, 0, 0, 0, 1)
PT_IS(Matrix, MatrixIdentity(void), MatrixScale(1, 1, 1))
PT_IS(Matrix, QuaternionToMatrix(Quaternion q),
      pt_of_columns(Vector3RotateByQuaternion(pt_vector(1, 0, 0), q),
                    Vector3RotateByQuaternion(pt_vector(0, 1, 0), q),
                    Vector3RotateByQuaternion(pt_vector(0, 0, 1), q)))
PT_IS(Matrix, MatrixRotate(Vector3 axis, float t), QuaternionToMatrix(QuaternionFromAxisAngle(axis, t)))
PT_IS(Matrix, MatrixRotateX(float t), MatrixRotate(pt_vector(1, 0, 0), t))
PT_IS(Matrix, MatrixRotateY(float t), MatrixRotate(pt_vector(0, 1, 0), t))
PT_IS(Matrix, MatrixRotateZ(float t), MatrixRotate(pt_vector(0, 0, 1), t))
// clang-format on

// `first` is applied first.
static inline Matrix MatrixMultiply(Matrix first, Matrix then) {
  union {
    Matrix whole;
    float at[4][4];
  } a = {then}, b = {first}, product = {MatrixScale(0, 0, 0)};
  product.at[3][3] = 0;
  for (int i = 0; i < 64; ++i) {
    product.at[i / 16][i / 4 % 4] += a.at[i / 16][i % 4] * b.at[i % 4][i / 4 % 4];
  }
  return product.whole;
}
