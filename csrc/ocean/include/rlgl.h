// Stands in for raylib's header of this name. Its matrix stack moves 2-D drawing.
#pragma once

#include "raylib.h"

#ifdef __cplusplus
extern "C" {
#endif

void rlPushMatrix(void), rlPopMatrix(void), rlTranslatef(float x, float y, float z),
    rlRotatef(float degrees, float x, float y, float z), rlScalef(float x, float y, float z);

#ifdef __cplusplus
}
#endif
