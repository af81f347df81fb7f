// The host's own vectors.
#pragma once

#include "core/machine.h"

#if defined(__AVX512BW__)
constexpr Index kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr Index kVectorBytes = 32;
#else
constexpr Index kVectorBytes = 16;
#endif
