/* When a tensor or a node was made: "during that call?", and "which of these is newest?"
 *
 * A counter that all threads shared would slow each of them down. So each thread counts in a range
 * of its own, and a clock orders the moments of different threads. Threads race only to take a
 * range. */
#include "base.h"

moment moment_now(void)
{
    static _Alignas(128) _Atomic uint64_t ranges;
    static POBJ_THREAD_LOCAL uint64_t next;
    uint64_t serial = next++;
    if (POBJ_UNLIKELY(serial % ((uint64_t)1 << SERIAL_BITS) == 0)) {
        serial = atomic_fetch_add(&ranges, 1) << SERIAL_BITS;
        next = serial + 1;
    }
    PyTime_t time = 0;
    if (atomic_load(&ranges) > 1)
        PyTime_PerfCounterRaw(&time);
    return (moment){serial, time};
}
