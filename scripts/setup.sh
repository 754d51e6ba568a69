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

# A stamp is written last, so an install that was cut short is done again.
install_pins() {
  local pins="$root/requirements" stamp="$root/.venv/pins-$1" wanted
  if [ -n "${PUFFER_PYTHON:-}" ]; then return; fi
  wanted=$(cat "$pins"/*.txt | cksum)
  if [ -x "$python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then return; fi
  "$python" -m pip --version >/dev/null 2>&1 || make_venv
  echo "Installing requirements/$1.txt into .venv. The first time, this takes a few minutes." >&2
  local install=("$python" -m pip install --quiet --disable-pip-version-check)
  # Python compiles the few modules that get imported in far less time than pip takes for all.
  if [ -z "${PYTHONDONTWRITEBYTECODE:-}" ]; then install+=(--no-compile); fi
  "${install[@]}" -r "$pins/$1.txt" -c "$pins/indirect.txt" >&2 ||
    fail "the install failed. Without a network, set PUFFER_PYTHON to an interpreter that has torch."
  # A CUDA build of torch brings its own NVRTC, which must not be replaced.
  if [ "$1" = test ] && "$python" -c 'import torch; exit(torch.version.cuda is not None)'; then
    "${install[@]}" -r "$pins/nvrtc.txt" >&2 || fail "the install of NVRTC failed."
  fi
  echo "$wanted" >"$stamp"
}

# By content, as a checkout or a copy may leave changed files with old dates.
native_state() {
  echo "$python ${CXX:-} ${CXXFLAGS:-} ${LDFLAGS:-}"
  find setup.py csrc envs puffer_train/core/schema.py puffer_train/_native*.so -type f \
    ! -name '*.cu' -exec cksum {} + 2>/dev/null | sort || true
}

build_native() (
  cd "$root"
  local stamp=build/native-state
  if [ "$(cat "$stamp" 2>/dev/null)" = "$(native_state)" ]; then return; fi
  echo "Building the native code." >&2
  "$python" setup.py --quiet build_ext --inplace >&2 ||
    fail "the build failed. It needs a C++17 compiler, and setuptools and pybind11 in $python."
  if compgen -G 'puffer_train/_native*.so' >/dev/null; then native_state >"$stamp"; fi
)

prepare() {
  python=${PUFFER_PYTHON:-$root/.venv/bin/python}
  if [ -n "${PUFFER_PYTHON:-}" ]; then
    is_recent "$python" || fail "PUFFER_PYTHON=$python is not Python 3.11 or newer." 2
    python=$(command -v "$python")
    [[ $python = /* ]] || python=$PWD/$python
  fi
  mkdir -p "$root/build"
  (
    if command -v flock >/dev/null; then flock 9; fi # two commands may start at once
    install_pins run
    install_pins "$1" & # pip uses one core, so the build goes on beside it
    build_native
    wait $!
  ) 9>"$root/build/setup.lock"
  export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
}
