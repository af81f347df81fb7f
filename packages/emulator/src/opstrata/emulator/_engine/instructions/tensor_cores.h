// The sums of NVIDIA's tensor cores, bit for bit.
//
// Products are exact, and each has the sum of its factors' exponents. A block of them and the
// accumulator are aligned to the largest exponent, each is cut toward zero, and so is their sum.
// The model is Khattak and Mikaitis's. scripts/tensor_cores.py holds it to their recordings.
#pragma once

#include "core/machine.h"

// Mirrored by `TensorCore` in _lowering/tensor_cores.py.
struct TensorCore {
  Index block;         // How many products are aligned together. Zero for a chain of FMAs.
  Index aligned_bits;  // The fraction bits that each term keeps, below the largest exponent.
  Index sum_bits;      // Those that their sum keeps. With 10 it is a float16, rounded to nearest.
  Index least_exponents[2];  // Of each operand's format. A subnormal counts as having it.
};

constexpr Index kFloat16Bits = 10;

// The matrices are dense, and each of their sizes is a power of two.
struct Matrices {
  Index rows, columns, depth;
  const float* a;
  const float* b;
  float* sums;
};

void add_products_as(const TensorCore& core, const Matrices& matrices);
