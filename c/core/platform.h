/* All that the C code needs beyond C11: for POSIX and Windows, and for gcc, clang and MSVC.
 * No other file names a system call or a compiler's extension. */
#ifndef POBJ_PLATFORM_H
#define POBJ_PLATFORM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ---- The compiler ---- */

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

/* ---- The operating system ---- */

/* Starts a thread that nobody joins. Only the signals that report a fault are delivered to it: the
 * rest are for the program's own threads. False if the system refuses. */
bool pobj_thread_start(void (*run)(void), size_t stack_bytes);
/* Differs between any two threads that are both alive. A child of fork() keeps its parent's. */
uintptr_t pobj_thread_id(void);
/* Offers the processor to another thread. */
void pobj_thread_yield(void);
/* A signal may cut it short. */
void pobj_sleep(uint32_t microseconds);
/* Seconds since some fixed moment. It never goes back. */
double pobj_clock(void);
/* As pthread_atfork(): any of the three may be NULL, and 0 means success. Where there is no fork()
 * it does nothing. */
int pobj_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void));

#endif
