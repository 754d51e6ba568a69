#include "engine.h"

namespace pt::PT_ISA {
namespace {

Engine* create(const Description* description) { return new Engine(*description); }

void destroy(Engine* engine) { delete engine; }

void refresh(Engine* engine) { engine->network.pack(); }

i64 fastest() { return i64(fastest_arithmetic()); }

}  // namespace

PT_KERNEL("fused_create", create);
PT_KERNEL("fused_destroy", destroy);
PT_KERNEL("fused_refresh", refresh);
PT_KERNEL("fused_fastest_arithmetic", fastest);

}  // namespace pt::PT_ISA
