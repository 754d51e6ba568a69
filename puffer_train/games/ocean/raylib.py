"""The Python side of the stand-in for raylib: the names that only have to exist, and pictures."""

import ctypes
import os
import string
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.games.interface import Shape

_COLORS = """LIGHTGRAY C8C8C8 GRAY 828282 DARKGRAY 505050 YELLOW FDF900 GOLD FFCB00 ORANGE FFA100
    PINK FF6DC2 RED E62937 MAROON BE2137 GREEN 00E430 LIME 009E2F DARKGREEN 00752C SKYBLUE 66BFFF
    BLUE 0079F1 DARKBLUE 0052AC PURPLE C87AFF VIOLET 873CBE DARKPURPLE 701F7E BEIGE D3B083
    BROWN 7F6A4F DARKBROWN 4C3F2F WHITE FFFFFF BLACK 000000 BLANK 00000000 MAGENTA FF00FF
    RAYWHITE F5F5F5"""

# By prefix. No function here goes by their values, which only have to differ.
_CONSTANTS = {
    "KEY_": f"""NULL APOSTROPHE COMMA MINUS PERIOD SLASH ZERO ONE TWO THREE FOUR FIVE SIX SEVEN
        EIGHT NINE SEMICOLON EQUAL {" ".join(string.ascii_uppercase)} LEFT_BRACKET BACKSLASH
        RIGHT_BRACKET GRAVE SPACE ESCAPE ENTER TAB BACKSPACE INSERT DELETE RIGHT LEFT DOWN UP
        PAGE_UP PAGE_DOWN HOME END CAPS_LOCK PAUSE {" ".join(f"F{n}" for n in range(1, 13))}
        LEFT_SHIFT LEFT_CONTROL LEFT_ALT LEFT_SUPER RIGHT_SHIFT RIGHT_CONTROL RIGHT_ALT RIGHT_SUPER
        {" ".join(f"KP_{n}" for n in range(10))} KP_DECIMAL KP_DIVIDE KP_MULTIPLY KP_SUBTRACT KP_ADD
        KP_ENTER KP_EQUAL""",
    "MOUSE_": """BUTTON_LEFT BUTTON_RIGHT BUTTON_MIDDLE LEFT_BUTTON RIGHT_BUTTON MIDDLE_BUTTON
        CURSOR_DEFAULT CURSOR_ARROW CURSOR_IBEAM CURSOR_CROSSHAIR CURSOR_POINTING_HAND""",
    "GAMEPAD_AXIS_": "LEFT_X LEFT_Y RIGHT_X RIGHT_Y LEFT_TRIGGER RIGHT_TRIGGER",
    "FLAG_": """VSYNC_HINT FULLSCREEN_MODE MSAA_4X_HINT BORDERLESS_WINDOWED_MODE WINDOW_RESIZABLE
        WINDOW_UNDECORATED WINDOW_HIDDEN WINDOW_MAXIMIZED WINDOW_ALWAYS_RUN WINDOW_TRANSPARENT
        WINDOW_HIGHDPI""",
    "LOG_": "ALL TRACE DEBUG INFO WARNING ERROR FATAL NONE",
    "CAMERA_": "PERSPECTIVE ORTHOGRAPHIC CUSTOM FREE ORBITAL FIRST_PERSON THIRD_PERSON",
    "BLEND_": """ALPHA ADDITIVE MULTIPLIED ADD_COLORS SUBTRACT_COLORS ALPHA_PREMULTIPLY CUSTOM
        CUSTOM_SEPARATE""",
    "RL_": """LINES TRIANGLES QUADS BLEND_CUSTOM BLEND_CUSTOM_SEPARATE ZERO ONE SRC_ALPHA
        ONE_MINUS_SRC_ALPHA FUNC_ADD MIN MAX""",
    "TEXTURE_": """FILTER_POINT FILTER_BILINEAR FILTER_TRILINEAR FILTER_ANISOTROPIC_4X
        FILTER_ANISOTROPIC_16X WRAP_REPEAT WRAP_CLAMP WRAP_MIRROR_REPEAT""",
    "SHADER_UNIFORM_": "FLOAT VEC2 VEC3 VEC4 INT IVEC2 IVEC3 IVEC4 SAMPLER2D",
    "SHADER_LOC_": """VECTOR_VIEW MATRIX_MVP MATRIX_VIEW MATRIX_PROJECTION MATRIX_MODEL
        MATRIX_NORMAL COLOR_DIFFUSE COLOR_AMBIENT MAP_ALBEDO MAP_DIFFUSE MAP_NORMAL""",
    "MATERIAL_MAP_": "ALBEDO DIFFUSE METALNESS SPECULAR NORMAL ROUGHNESS EMISSION HEIGHT CUBEMAP",
    "PIXELFORMAT_UNCOMPRESSED_": "GRAYSCALE GRAY_ALPHA R8G8B8 R8G8B8A8 R32 R32G32B32A32",
}

# By the type of the zero that each returns: nobody presses a key, and nothing makes a sound.
_IDLE = {
    "void": """SetConfigFlags SetTraceLogLevel TraceLog SetWindowTitle SetWindowPosition
        SetWindowState SetWindowMinSize SetWindowIcon ClearWindowState MaximizeWindow
        ToggleFullscreen ToggleBorderlessWindowed SetExitKey SetMouseCursor SetMousePosition
        ShowCursor HideCursor EnableCursor DisableCursor PollInputEvents SwapScreenBuffer WaitTime
        TakeScreenshot DrawFPS BeginBlendMode EndBlendMode SetTextureFilter SetTextureWrap
        GenTextureMipmaps SetTextLineSpacing ImageFormat UnloadFont UnloadShader EndShaderMode
        SetShaderValue SetShaderValueV SetShaderValueMatrix SetShaderValueTexture UnloadModel
        UnloadMesh UnloadMaterial UnloadModelAnimation UnloadModelAnimations UpdateCamera
        InitAudioDevice CloseAudioDevice SetMasterVolume PlaySound StopSound UnloadSound UnloadWave
        SetSoundVolume SetSoundPitch SetSoundPan PlayMusicStream StopMusicStream UpdateMusicStream
        UnloadMusicStream SetMusicVolume rlSetBlendFactors rlSetBlendFactorsSeparate rlSetBlendMode
        rlEnableDepthTest rlDisableDepthTest rlEnableDepthMask rlDisableDepthMask rlSetLineWidth
        rlEnableBackfaceCulling rlDisableBackfaceCulling rlSetClipPlanes rlDrawRenderBatchActive""",
    "bool": """WindowShouldClose IsWindowFullscreen IsWindowResized IsWindowFocused IsWindowHidden
        IsWindowMinimized IsKeyDown IsKeyPressed IsKeyPressedRepeat IsKeyReleased IsMouseButtonDown
        IsMouseButtonPressed IsMouseButtonReleased IsGamepadAvailable IsGamepadButtonDown
        IsGamepadButtonPressed IsAudioDeviceReady IsSoundPlaying""",
    "int": """GetKeyPressed GetCharPressed GetMouseX GetMouseY GetCurrentMonitor GetShaderLocation
        GetShaderLocationAttrib""",
    "float": "GetMouseWheelMove GetGamepadAxisMovement",
    "Vector2": "GetMousePosition GetMouseDelta GetMouseWheelMoveV GetWindowPosition",
    "Font": "GetFontDefault LoadFont LoadFontEx",
    "Wave": "LoadWave",
    "Sound": "LoadSound LoadSoundFromWave LoadSoundAlias",
    "Music": "LoadMusicStream",
}

# The same, but they end an attempt to show the game.
_UNDRAWN = {
    "draws in 3-D": {
        "void": """BeginMode3D EndMode3D DrawLine3D DrawPoint3D DrawCircle3D DrawTriangle3D
            DrawTriangleStrip3D DrawCube DrawCubeV DrawCubeWires DrawCubeWiresV DrawSphere
            DrawSphereEx DrawSphereWires DrawCylinder DrawCylinderEx DrawCylinderWires
            DrawCylinderWiresEx DrawCapsule DrawCapsuleWires DrawPlane DrawRay DrawGrid DrawModel
            DrawModelEx DrawModelWires DrawModelWiresEx DrawBoundingBox DrawBillboard
            DrawBillboardRec DrawBillboardPro DrawMesh DrawMeshInstanced UploadMesh UpdateMeshBuffer
            UpdateModelAnimation SetMaterialTexture rlBegin rlEnd rlVertex2f rlVertex3f rlNormal3f
            rlTexCoord2f rlColor3f rlColor4f rlColor4ub rlSetTexture rlMultMatrixf""",
        "Model": "LoadModel LoadModelFromMesh",
        "Mesh": """GenMeshPoly GenMeshPlane GenMeshCube GenMeshSphere GenMeshCylinder GenMeshCone
            GenMeshTorus GenMeshHeightmap""",
        "Material": "LoadMaterialDefault",
        "ModelAnimation*": "LoadModelAnimations",
        "BoundingBox": "GetModelBoundingBox GetMeshBoundingBox",
        "Vector2": "GetWorldToScreen",
        "Ray": "GetScreenToWorldRay GetMouseRay",
    },
    "draws with shaders": {"void": "BeginShaderMode"},
}

_PREAMBLE = """void pt_cannot_draw(const char* function, const char* what);
#ifdef __cplusplus
#define PT_ANY ...
#else
#define PT_ANY
#endif
#define PT_ZERO_OF(type) static type pt_zero; return pt_zero;"""


def names_header() -> str:
    """The text of pt_raylib_names.h."""
    words, lines = _COLORS.split(), [_PREAMBLE]
    for name, digits in zip(words[::2], words[1::2], strict=True):
        parts = ", ".join(map(str, bytes.fromhex(digits.ljust(8, "F"))))
        lines.append(f"#define {name} CLITERAL(Color){{{parts}}}")
    for prefix, names in _CONSTANTS.items():
        lines.append(f"enum {{{', '.join(prefix + name for name in names.split())}}};")
    for what, functions in {"": _IDLE, **_UNDRAWN}.items():
        for kind, names in functions.items():
            result = "" if kind == "void" else f"PT_ZERO_OF({kind})"
            for name in names.split():
                stop = f'pt_cannot_draw("{name}", "{what}");' if what else ""
                lines.append(f"static inline {kind} {name}(PT_ANY) {{ {stop} {result} }}")
    return "\n".join([*lines, ""])


_LOAD = CFUNCTYPE(None, c_char_p, c_void_p)
_PAINT = CFUNCTYPE(None, POINTER(Shape), c_int, c_void_p, c_int, c_int)


class RaylibWindow:
    """That of one loaded copy of a game."""

    def __init__(self, code: ctypes.CDLL, name: str) -> None:
        self._code, self._name, self._unread = code, name, set[bytes]()
        self._painter = _LOAD(self._load), _PAINT(_paint_texture)
        code.pt_ocean_set_painter(
            (c_void_p * 2)(*(ctypes.cast(f, c_void_p) for f in self._painter))
        )
        code.pt_ocean_end_frame.restype = POINTER(Shape)
        self.frames_per_second = 60.0

    def begin_frame(self) -> None:
        self._code.pt_ocean_begin_frame()

    def end_frame(self) -> list[Shape]:
        sizes = (c_int * 4)()
        shapes = self._code.pt_ocean_end_frame(sizes)
        count, width, height, self.frames_per_second = sizes
        return [Shape(Shape.BACKGROUND, 0, 0, 0, width, height), *shapes[:count]]

    def paint(self, shapes: list[Shape]) -> np.ndarray:
        from puffer_train.games.drawing import paint

        if len(shapes) == 1 or not shapes[0].x2:
            raise UsageError(f"{self._name} cannot be shown: it opens no window, or draws nothing.")
        return paint(shapes, self._name, smooth=False)

    def _load(self, path: bytes, image: int) -> None:
        from puffer_train.games.drawing import load_image

        try:
            picture = load_image(Path(os.fsdecode(path)))
        except UsageError as error:  # raylib goes on too
            if path not in self._unread:
                note(f"{self._name} is drawn without a picture: {error}")
            self._unread.add(path)
        else:
            self._code.pt_ocean_new_image(c_void_p(image), picture.tobytes(), *picture.size)


def _paint_texture(shapes: "ctypes._Pointer[Shape]", count: int, pixels: int, *size: int) -> None:
    """A texture that is drawn on lies upside down, as in OpenGL."""
    from PIL import Image

    from puffer_train.games.drawing import paint_on

    memory: Any = (ctypes.c_uint8 * (4 * size[0] * size[1])).from_address(pixels)
    rows = np.frombuffer(memory, np.uint8).reshape(size[1], size[0], 4)[::-1]
    image = Image.fromarray(rows.copy())
    paint_on(image, shapes[:count])
    rows[:] = np.asarray(image)
