// A MinGRU layer's backward scan on gates that were kept, for a layer so wide that reading them
// costs less than multiplying again. A block takes 64 channels of a bundle.
// Example constants: PT_WIDTH=96 PT_HOPPER=0
#include "cuda/kernel.h"
#include "cuda/layered/mingru_layer.h"

using namespace pt;

PT_RUN_KERNEL_WITH(__launch_bounds__(kTeamThreads, 4), layered_mingru_kept, MinGruLayer layer) {
  follow_last_kernel();
  __shared__ TeamShared shared;
  const ProductTeam team(shared, 0);
  const int item = layer.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int panel = item % kPanels, parts = int(layer.tokens.steps) / kPanelSteps;
  const int first = item / kPanels * parts;
  const bool real = panel * kPanel + team.first_row() < kLayerWidth;
  float carry[2] = {};
#pragma unroll 1
  for (int column = first + parts - 1; column >= first; --column) {
    const int token = column * kPanel + team.thread() % kPanel;
    const i64 band = layer.band(panel, column);
    const Band gradient = Band::load(layer.gradient.panel(panel, column));
    const Tile states = layer.states[band].load();
    Tile kept[kPanelTiles * kGates];
    PT_UNROLL
    for (int i = 0; i < kPanelTiles * kGates; ++i) {
      kept[i] = layer.kept[band * kPanelTiles * kGates + i].load();
    }
    const float inverse = PendingNote(layer, token).share(layer, team);
    ColumnAdder<1> adder;
    if (real) {
      team.desk().put(gradient);
      const auto halves = [&](int tile, const Slots&) {
        return Halves::of_rounded(kept + tile * kGates);
      };
      mingru_band_backward(layer, team, panel, column, 0, states, carry, adder, halves);
    }
    write_pulls(layer, team, panel, token, inverse, adder);
  }
}
