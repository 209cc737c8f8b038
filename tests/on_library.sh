#!/usr/bin/env bash
# Runs the op tests on a library that CMake built: on_library.sh none|address|thread LIBRARY [pytest options]
set -euo pipefail
sanitizer=$1
export KGSCORE_LIBRARY=$2 KGSCORE_EXAMPLES=${KGSCORE_EXAMPLES:-12}
shift 2

# Python is not instrumented, so the sanitizer's runtime has to be loaded first.
runtime() { echo "LD_PRELOAD=$(${CXX:-c++} -print-file-name="$1") $(${CXX:-c++} -print-file-name=libstdc++.so)"; }
case $sanitizer in
  address) prefix=(env ASAN_OPTIONS=detect_leaks=0 "$(runtime libasan.so)") ;;
  # It cannot see OpenMP's synchronisation, and needs a fixed address layout.
  thread) prefix=(setarch -R env TSAN_OPTIONS=halt_on_error=1 OMP_NUM_THREADS=1 "$(runtime libtsan.so)") ;;
  *) prefix=(env) ;;
esac
exec "${prefix[@]}" "$(python -c 'import sys; print(sys.executable)')" -m pytest tests/ops tests/cuda --quiet --capture=sys \
  -p no:cacheprovider -m "not slow and not tracing" "$@"
