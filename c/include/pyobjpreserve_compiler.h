/* What the project's own C shares, in both extensions: what it needs of gcc, clang and MSVC beyond
 * C11, and allocation that a test can make fail. It is no part of the C API. */
#ifndef PYOBJPRESERVE_COMPILER_H
#define PYOBJPRESERVE_COMPILER_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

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

/* Keeps two writes under a lock in order, for a child of fork() that takes the lock over. */
#define POBJ_FORK_ORDER() atomic_thread_fence(memory_order_release)
#ifdef __SANITIZE_THREAD__ /* which has no fences */
#undef POBJ_FORK_ORDER
#define POBJ_FORK_ORDER() atomic_signal_fence(memory_order_release)
#endif

/* A test build (tests/runtime/hooks.c) can stop a thread at a named point and fail allocations. */
#ifdef POBJ_TESTING
void pobj_test_pause(const char *point);
bool pobj_test_allocation_fails(void);
#define POBJ_PAUSE(point) pobj_test_pause(point)
#define POBJ_ALLOCATION_FAILS() pobj_test_allocation_fails()
#else
#define POBJ_PAUSE(point) ((void)0)
#define POBJ_ALLOCATION_FAILS() false
#endif

static inline void *pobj_alloc(size_t size)
{
    return POBJ_ALLOCATION_FAILS() ? NULL : malloc(size);
}

static inline void *pobj_alloc_zeroed(size_t count, size_t size)
{
    return POBJ_ALLOCATION_FAILS() ? NULL : calloc(count, size);
}

/* Makes room for more items in a malloc'd array whose indexes fit in 32 bits. On failure the array
 * is as it was. */
static inline bool pobj_reserve(void **items, size_t *capacity, size_t used, size_t more,
                                size_t item_size)
{
    if (used + more <= *capacity)
        return true;
    size_t larger = 2 * used + more + 16;
    void *block = larger >= UINT32_MAX || POBJ_ALLOCATION_FAILS()
                      ? NULL
                      : realloc(*items, larger * item_size);
    if (block) {
        *items = block;
        *capacity = larger;
    }
    return block;
}

#endif
