/* All that the C code needs of the operating system, for POSIX and Windows. No other file names a
 * system call. */
#ifndef POBJ_PLATFORM_H
#define POBJ_PLATFORM_H

#include <pyobjpreserve_compiler.h>
#include <stddef.h>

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
