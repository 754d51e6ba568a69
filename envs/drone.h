// Drone: fly a quadrotor of unknown mass through waypoints, by the thrust of its four motors.
//
// A waypoint is passed when the drone comes within `radius`, and missed when its time runs out.
// Either way the next appears. Straying far ends the flight, and misses all that are left. The
// reward is the metres gained on the waypoint, 1 for passing it, and a small cost for spinning.
// Units are SI, and z is up. The motors stand on the body's +x, +y, -x and -y axes.
#include "game/contract.h"

struct Vector {
  float x, y, z;

  Vector operator+(Vector b) const { return {x + b.x, y + b.y, z + b.z}; }
  Vector operator-(Vector b) const { return {x - b.x, y - b.y, z - b.z}; }
  Vector operator*(float factor) const { return {x * factor, y * factor, z * factor}; }
  Vector cross(Vector b) const { return {y * b.z - z * b.y, z * b.x - x * b.z, x * b.y - y * b.x}; }
  float dot(Vector b) const { return x * b.x + y * b.y + z * b.z; }
  float length() const { return puffer::sqrt(dot(*this)); }
};

// A unit quaternion.
struct Rotation {
  float w = 1;
  Vector axis{};

  Vector apply(Vector v) const { return v + axis.cross(axis.cross(v) + v * w) * 2; }
  Vector undo(Vector v) const { return Rotation{-w, axis}.apply(v); }

  // After a small turn about the body's own axes, in radians.
  Rotation turned(Vector turn) const {
    const float new_w = w - 0.5f * axis.dot(turn);
    const Vector new_axis = axis + (turn * w + axis.cross(turn)) * 0.5f;
    const float scale = 1 / puffer::sqrt(new_w * new_w + new_axis.dot(new_axis));
    return {new_w * scale, new_axis * scale};
  }
};

struct Game {
  static constexpr int version = 1;
  static constexpr float kDt = 0.02f, kGravity = 9.81f;
  static constexpr float kArm = 0.12f, kTwist = 0.02f;  // a motor's torques, per newton of thrust
  static constexpr float kInertia = 0.01f;              // per kg, about x and y; twice that about z
  static constexpr float kDrag = 0.2f, kSpinDrag = 1;   // of the speed and the spin, a second
  static constexpr float kMaxSpin = 40, kStrayed = 3;   // metres farther than at the leg's start

  struct Parameters {
    PUFFER_PARAMETER(float, mass, 1, 0.1, 10, "kg, on average");
    PUFFER_PARAMETER(float, mass_spread, 0.25f, 0, 0.9,
                     "a flight's mass is off by up to this part");
    PUFFER_PARAMETER(float, max_thrust, 5, 0.1, 100, "newtons a motor");
    PUFFER_PARAMETER(float, motor_lag, 0.05f, 0.02, 1, "a motor's time constant, in seconds");
    PUFFER_PARAMETER(int, waypoints, 8, 1, 1000, "in a flight");
    PUFFER_PARAMETER(float, spacing, 2, 0.1, 20, "metres between them, in a random direction");
    PUFFER_PARAMETER(float, radius, 0.2f, 0.01, 5, "metres within which one is passed");
    PUFFER_PARAMETER(float, seconds, 5, 0.1, 60, "allowed for each");
    PUFFER_ARRAY(float, track, "", "a file of waypoints, x y z a line, to fly round instead");
  };

  Vector position, velocity, spin;  // the spin is about the body's axes
  Rotation attitude;
  float throttle[4];  // 0 to 1
  float mass;
  Vector target;
  float leg;  // the distance to the target when it appeared
  int steps;  // since then
  int passed, missed;

  // In the body's axes: the target, the velocity, the way up and the spin. Then the throttles, and
  // the part of the waypoint's time that is gone.
  static puffer::Spec spec(const Parameters& p) {
    puffer::Spec spec;
    spec.features = 17;
    spec.continuous = 4;  // -1 is off, and 1 is full thrust
    spec.steps_per_second = 1 / kDt;
    spec.require(!p.track.rows || p.track.columns == 3, "track must have three numbers a line");
    return spec;
  }

  void reset(const Parameters& p, puffer::Random& random) {
    mass = p.mass * (1 + p.mass_spread * random.uniform(-1, 1));
    for (float& motor : throttle) motor = 0.5f;
    next_target(p, random);
  }

  void step(const Parameters& p, puffer::Step& step) {
    const float before = (target - position).length();
    PUFFER_UNROLL
    for (int i = 0; i < 4; ++i) {
      throttle[i] += (0.5f * (step.value(i) + 1) - throttle[i]) * (kDt / p.motor_lag);
    }
    fly(p);
    ++steps;

    const float distance = (target - position).length();
    const bool arrived = distance <= p.radius;
    step.reward(before - distance + float(arrived) - 0.001f * spin.length());
    if (distance > leg + kStrayed) {
      missed = puffer::max(p.waypoints - passed, missed + 1);
    } else if (arrived || steps >= allowed_steps(p)) {
      passed += arrived;
      missed += !arrived;
      next_target(p, step.random);
    }
    if (passed + missed >= p.waypoints) step.end();
  }

  void observe(const Parameters& p, int, float* out) const {
    put(attitude.undo(target - position), out);
    put(attitude.undo(velocity), out + 3);
    put(attitude.undo({0, 0, 1}), out + 6);
    put(spin, out + 9);
    for (int i = 0; i < 4; ++i) out[12 + i] = throttle[i];
    out[16] = float(steps) / float(allowed_steps(p));
  }

  void report(const Parameters&, int, puffer::Report& report) const {
    report.add("reached", float(passed) / float(puffer::max(passed + missed, 1)));
  }

  // From above and aside, following the drone, over a grid that hangs below it.
  void draw(const Parameters& p, puffer::Canvas& canvas) const {
    constexpr float kPixelsPerMetre = 70, kDrawnArm = 0.36f;
    const auto screen = [&](Vector point) {
      const Vector v = (point - position) * kPixelsPerMetre;
      return Vector{240 + 0.94f * v.x + 0.34f * v.y, 150 + 0.15f * v.x - 0.4f * v.y - 0.9f * v.z,
                    0};
    };
    const auto line = [&](Vector from, Vector to, float width, puffer::u32 color) {
      canvas.line(screen(from).x, screen(from).y, screen(to).x, screen(to).y, width, color);
    };
    canvas.background(480, 360, 0x101820);
    const Vector grid{puffer::floor(position.x), puffer::floor(position.y), position.z - 2};
    for (float i = -12; i <= 12; ++i) {
      line(grid + Vector{i, -12, 0}, grid + Vector{i, 12, 0}, 1, 0x24323d);
      line(grid + Vector{-12, i, 0}, grid + Vector{12, i, 0}, 1, 0x24323d);
    }
    line(target, {target.x, target.y, grid.z}, 1, 0x3f7a44);
    line(position, {position.x, position.y, grid.z}, 1, 0x546e7a);
    canvas.circle(screen(target).x, screen(target).y, p.radius * kPixelsPerMetre, 0x66bb6a);
    const Vector arms[] = {{1, 0, 0}, {0, 1, 0}, {-1, 0, 0}, {0, -1, 0}};
    for (int i = 0; i < 4; ++i) {
      const Vector motor = position + attitude.apply(arms[i] * kDrawnArm);
      line(position, motor, 4, 0xf5f5f5);
      line(motor, motor + attitude.apply({0, 0, -0.4f * throttle[i]}), 3, 0xff8a50);
      canvas.circle(screen(motor).x, screen(motor).y, 5, 0x4dd0e1);
    }
    canvas.text(10, 10, 20, 0xf5f5f5, "Waypoints ", passed);
  }

 private:
  static int allowed_steps(const Parameters& p) { return puffer::nearest(p.seconds * (1 / kDt)); }
  static void put(Vector v, float* out) { out[0] = v.x, out[1] = v.y, out[2] = v.z; }

  void fly(const Parameters& p) {
    const float* t = throttle;
    const float full = p.max_thrust / mass;  // the acceleration from one motor
    const Vector torque{kArm * (t[1] - t[3]), kArm * (t[2] - t[0]),
                        0.5f * kTwist * (t[0] - t[1] + t[2] - t[3])};
    // Euler's equations, which for these inertias turn the spin about z at its own z rate.
    const auto [sin, cos] = puffer::sincos(spin.z * kDt);
    spin = {cos * spin.x - sin * spin.y, sin * spin.x + cos * spin.y, spin.z};
    spin = spin + (torque * (full / kInertia) - spin * kSpinDrag) * kDt;
    spin = {limited(spin.x), limited(spin.y), limited(spin.z)};
    attitude = attitude.turned(spin * kDt);

    const Vector lift = attitude.apply({0, 0, full * (t[0] + t[1] + t[2] + t[3])});
    velocity = velocity + (lift - Vector{0, 0, kGravity} - velocity * kDrag) * kDt;
    position = position + velocity * kDt;
  }

  static float limited(float rate) { return puffer::clamp(rate, -kMaxSpin, kMaxSpin); }

  void next_target(const Parameters& p, puffer::Random& random) {
    if (p.track.rows) {
      const int row = (passed + missed) % p.track.rows;
      target = {p.track.at(row, 0), p.track.at(row, 1), p.track.at(row, 2)};
    } else {
      const float up = random.uniform(-1, 1), level = puffer::sqrt(1 - up * up);
      const auto [sin, cos] = puffer::sincos(random.uniform(0, 2 * puffer::pi));
      target = target + Vector{level * cos, level * sin, up} * p.spacing;
    }
    leg = (target - position).length();
    steps = 0;
  }
};
