// Drive to an address in a town whose roads each world lays out for itself.
//
// It shows a game for the host alone: the town is built once, in `init`, on the heap, and is as
// large as `side` asks. Junctions form a square, and a quarter of the roads are closed. A
// delivery pays 1, and must be made in four times the steps of the shortest route.
#include <vector>

#include "game/contract.h"

struct Game {
  static constexpr int version = 2;
  static constexpr bool host_only = true;

  struct Parameters {
    PUFFER_SIZE(side, 12, 3, 1024, "of the town, in junctions");
    PUFFER_PARAMETER(int, reach, 8, 1, 1000, "the longest route that an address is away");
  };

  std::vector<unsigned char> roads;  // a bit for each way out of a junction: up, down, left, right
  int place, address, steps_left, last_way;

  // The four ways out, the address's direction down and right, and the last way taken.
  static puffer::Spec spec(const Parameters&) {
    puffer::Spec spec;
    spec.features = 10;
    spec.low = -1;
    spec.high = 1;
    spec.add_head(4);
    spec.steps_per_second = 4;
    return spec;
  }

  // Each junction joins the one above or to its left, so all can be reached, and perhaps both.
  void init(const Parameters& p, puffer::Random& random) {
    roads.resize(p.side * p.side);
    for (int at = 1; at < p.side * p.side; ++at) {
      const int draw = random.below(4);
      const bool has_up = at >= p.side, has_left = at % p.side;
      if (has_up && (draw != 0 || !has_left)) roads[at] |= 1, roads[at - p.side] |= 2;
      if (has_left && (draw != 1 || !has_up)) roads[at] |= 4, roads[at - 1] |= 8;
    }
  }

  void reset(const Parameters& p, puffer::Random& random) {
    place = random.below(p.side * p.side), last_way = -1;
    std::vector<int> found{place}, distance(roads.size(), -1);
    distance[place] = 0;
    for (unsigned next = 0; next < found.size() && distance[found[next]] < p.reach; ++next) {
      for (int way = 0; way < 4; ++way) {
        const int to = along(p, found[next], way);
        if (distance[to] < 0) distance[to] = distance[found[next]] + 1, found.push_back(to);
      }
    }
    address = found[1 + random.below(int(found.size()) - 1)];
    steps_left = 4 * distance[address];
  }

  void step(const Parameters& p, puffer::Step& step) {
    place = along(p, place, last_way = step.choice());
    if (place == address) step.reward(1);
    if (place == address || --steps_left == 0) step.end();
  }

  void observe(const Parameters& p, int, float* out) const {
    for (int way = 0; way < 4; ++way)
      out[way] = roads[place] >> way & 1, out[6 + way] = way == last_way;
    out[4] = puffer::clamp((address / p.side - place / p.side) / 4.f, -1.f, 1.f);
    out[5] = puffer::clamp((address % p.side - place % p.side) / 4.f, -1.f, 1.f);
  }

  void report(const Parameters&, int, puffer::Report& report) const {
    report.add("delivered", place == address);
  }

  void draw(const Parameters& p, puffer::Canvas& canvas) const {
    const float size = 384.f / p.side;
    const auto x = [&](int at) { return size * (at % p.side + 0.5f); };
    const auto y = [&](int at) { return size * (at / p.side + 0.5f); };
    canvas.background(384, 384, 0x101820);
    for (int at = 0; at < p.side * p.side; ++at) {
      for (const int to : {along(p, at, 1), along(p, at, 3)}) {
        if (to != at) canvas.line(x(at), y(at), x(to), y(to), size / 5, 0x546e7a);
      }
    }
    canvas.circle(x(address), y(address), size / 3, 0xffca45);
    canvas.circle(x(place), y(place), size / 4, 0x4dd0e1);
  }

 private:
  int along(const Parameters& p, int at, int way) const {
    const int strides[] = {-p.side, p.side, -1, 1};
    return roads[at] >> way & 1 ? at + strides[way] : at;
  }
};
