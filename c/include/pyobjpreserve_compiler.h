/* Part of pyobjpreserve_unstable.h: what the project's C needs of gcc, clang and MSVC beyond C11.
 */
#ifndef PYOBJPRESERVE_COMPILER_H
#define PYOBJPRESERVE_COMPILER_H

#include <stdbool.h>
#include <stdint.h>

/* POBJ_HOT marks a path that the benchmarks time: everything that it calls is inlined, up to a
 * POBJ_APART. POBJ_INLINE stands for "static inline", and insists. */
#if defined(__GNUC__) || defined(__clang__)
#define POBJ_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define POBJ_COLD __attribute__((cold, noinline))
#define POBJ_HOT __attribute__((flatten))
#define POBJ_APART __attribute__((noinline))
#define POBJ_INLINE static inline __attribute__((always_inline))
#define POBJ_THREAD_LOCAL _Thread_local
#else
#define POBJ_UNLIKELY(condition) (!!(condition))
#define POBJ_COLD __declspec(noinline)
#define POBJ_HOT
#define POBJ_APART __declspec(noinline)
#define POBJ_INLINE static __forceinline
#define POBJ_THREAD_LOCAL __declspec(thread)
#endif

/* Each says whether the true result is out of range. If it is not, *result has it. */
static inline bool pobj_add_overflows(int64_t a, int64_t b, int64_t *result)
{
    if (b < 0 ? a < INT64_MIN - b : a > INT64_MAX - b)
        return true;
    *result = a + b;
    return false;
}

static inline bool pobj_mul_overflows(int64_t a, int64_t b, int64_t *result)
{
#if defined(__GNUC__) || defined(__clang__)
    return __builtin_mul_overflow(a, b, result);
#else
    *result = (int64_t)((uint64_t)a * (uint64_t)b);
    return a == -1 ? b == INT64_MIN : a != 0 && *result / a != b;
#endif
}

/* The number of bits that are set. */
static inline unsigned pobj_popcount(uint64_t bits)
{
    unsigned count = 0;
    for (; bits; bits &= bits - 1)
        count++;
    return count;
}

#endif
