// The headers that must be included before an instruction set is switched on. Otherwise an inline function that the
// files of this folder share could be compiled for AVX-512, and then be called on a processor without it.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own AVX-512 intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../engine/plan.h"
#include "../half.h"
#include "../kernels.h"
#include "../memory.h"

#define KG_PRAGMA(text) _Pragma(#text)
#if defined(KG_QUICK_BUILD)
#define KG_INLINE inline
#define KG_LAMBDA
#define KG_UNROLL
#else
#define KG_INLINE inline __attribute__((always_inline))
#define KG_LAMBDA __attribute__((always_inline))
#define KG_UNROLL KG_PRAGMA(GCC unroll 16)
#endif

// cpp_extension has no per-file flags, so the instruction set is a pragma.
#if defined(__clang__)
#define KG_BEGIN_TARGET(features) \
  KG_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define KG_END_TARGET KG_PRAGMA(clang attribute pop)
#else
#define KG_BEGIN_TARGET(features) \
  KG_PRAGMA(GCC push_options)     \
  KG_PRAGMA(GCC target(features))
#define KG_END_TARGET KG_PRAGMA(GCC pop_options)
#endif
