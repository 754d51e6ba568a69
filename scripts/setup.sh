# Sourced by scripts/puffer, scripts/test and .ci/run, which set $root first.
# `prepare run` or `prepare test` leaves in $python an interpreter that can import this checkout.
# Everything here prints to standard error, as standard output may be a command's JSON.

fail() {
  echo "error: $1" >&2
  exit "${2:-1}"
}

is_recent() {
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

make_venv() {
  local candidate
  for candidate in python3 python3.13 python3.12 python3.11 python; do
    if is_recent "$candidate"; then
      echo "Making .venv with $("$candidate" --version)." >&2
      "$candidate" -m venv --clear "$root/.venv" >&2 ||
        fail "could not make .venv. On Debian and Ubuntu, install python3-venv."
      return
    fi
  done
  fail "puffer-train needs Python 3.11 or newer, and there is none on PATH."
}

pip_install() {
  # Python compiles the few modules that get imported in far less time than pip takes for all.
  local compile=--no-compile
  if [ -n "${PYTHONDONTWRITEBYTECODE:-}" ]; then compile=--compile; fi
  "$python" -m pip install --quiet --disable-pip-version-check "$compile" "$@" \
    -c "$root/requirements/indirect.txt" >&2 ||
    fail "the install failed. Without a network, set PUFFER_PYTHON to an interpreter that has torch."
}

pins_state() {
  cat "$root"/requirements/*.txt | cksum
}

has_pins() {
  local stamp="$root/.venv/pins-$1"
  if [ -n "${PUFFER_PYTHON:-}" ]; then return; fi
  [ -x "$python" ] && [ -f "$stamp" ] && [ "$(<"$stamp")" = "$(pins_state)" ]
}

# A stamp is written last, so an install that was cut short is done again.
install_pins() {
  if has_pins "$1"; then return; fi
  echo "Installing requirements/$1.txt into .venv. The first time, this takes a few minutes." >&2
  pip_install -r "$root/requirements/$1.txt"
  # A CUDA build of torch brings its own NVRTC, which must not be replaced.
  if [ "$1" = test ] && "$python" -c 'import torch; exit(torch.version.cuda is not None)'; then
    pip_install -r "$root/requirements/nvrtc.txt"
  fi
  pins_state >"$root/.venv/pins-$1"
}

# By content, as a checkout or a copy may leave changed files with old dates.
native_state() {
  echo "$python ${CXX:-} ${CXXFLAGS:-} ${LDFLAGS:-}"
  cd "$root"
  find setup.py csrc envs puffer_train/core/schema.py puffer_train/_native*.so -type f \
    ! -name '*.cu' ! -path 'envs/*.py*' -exec cksum {} + 2>/dev/null | sort || true
}

# The tests need every instruction set. A run needs this processor's, which Linux can name.
native_target() {
  if [ "$1" = run ] && grep -s -m 1 '^flags' /proc/cpuinfo; then
    echo "${PUFFER_CPU_ISA:-}"
  else
    echo all
  fi
}

has_native() {
  local stamp="$root/build/native-state" built sources
  [ -f "$stamp" ] || return
  built=$(<"$stamp") sources=$(native_state)
  [ "$built" = "all $sources" ] || [ "$built" = "$(native_target "$1") $sources" ]
}

build_native() (
  if has_native "$1"; then return; fi
  cd "$root"
  target=$(native_target "$1")
  if [ "$target" = all ]; then native=0; else native=1; fi
  echo "Building the native code." >&2
  PUFFER_BUILD_NATIVE=$native "$python" setup.py --quiet build_ext --inplace >&2 ||
    fail "the build failed. It needs a C++17 compiler, and setuptools in $python."
  if compgen -G 'puffer_train/_native*.so' >/dev/null; then
    echo "$target $(native_state)" >build/native-state
  fi
)

set_up() {
  if [ -n "${PUFFER_PYTHON:-}" ]; then
    is_recent "$python" || fail "PUFFER_PYTHON=$PUFFER_PYTHON is not Python 3.11 or newer." 2
  fi
  mkdir -p "$root/build"
  (
    if command -v flock >/dev/null; then flock 9; fi # two commands may start at once
    if ! has_pins run; then
      "$python" -m pip --version >/dev/null 2>&1 || make_venv
      pip_install setuptools -c "$root/requirements/run.txt" # all that the build needs
      if ! command -v "${CXX:-c++}" g++ clang++ >/dev/null; then
        echo "There is no C++ compiler, so Zig's goes into .venv." >&2
        pip_install -r "$root/requirements/compiler.txt"
      fi
    fi
    (install_pins run; install_pins "$1") & # pip uses one core, so the build goes on beside it
    build_native "$1"
    wait $!
  ) 9>"$root/build/setup.lock"
}

prepare() {
  python=$root/.venv/bin/python
  if [ -n "${PUFFER_PYTHON:-}" ]; then
    python=$(command -v "$PUFFER_PYTHON" || true)
    [[ $python = /* ]] || python=$PWD/$python
  fi
  # When nothing has changed, no Python is started and nothing is written.
  if ! { has_pins "$1" && has_native "$1"; }; then set_up "$1"; fi
  export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
}
