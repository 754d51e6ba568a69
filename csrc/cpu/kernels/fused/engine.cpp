#include "engine.h"

namespace pt::PT_ISA {
namespace {

Engine* create(const Description* description) { return new Engine(*description); }

void destroy(Engine* engine) { delete engine; }

void refresh(Engine* engine) {
  Network& network = engine->network;
  parallel_for(i64(network.weights.size()), [&](i64 number, int) { network.pack(number); });
}

}  // namespace

PT_KERNEL("fused_create", create);
PT_KERNEL("fused_destroy", destroy);
PT_KERNEL("fused_refresh", refresh);

}  // namespace pt::PT_ISA
