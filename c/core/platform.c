/* Threads, sleeping and fork(), on POSIX and Windows. */
#if !defined(_WIN32) && !defined(_POSIX_C_SOURCE)
#define _POSIX_C_SOURCE 200809L /* which a strict -std=c11 leaves out */
#endif

#include "platform.h"

/* Both systems hand a new thread a data pointer, and C has no cast from a function to one. */
typedef union start {
    void (*run)(void);
    void *argument;
} start;

uintptr_t pobj_thread_id(void)
{
    static POBJ_THREAD_LOCAL char marker;
    return (uintptr_t)&marker;
}

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <process.h>
#include <windows.h>

#ifndef CREATE_WAITABLE_TIMER_HIGH_RESOLUTION
#define CREATE_WAITABLE_TIMER_HIGH_RESOLUTION 2
#endif

static unsigned __stdcall thread_main(void *argument)
{
    (start){.argument = argument}.run();
    return 0;
}

bool pobj_thread_start(void (*run)(void), size_t stack_bytes)
{
    uintptr_t thread =
        _beginthreadex(NULL, (unsigned)stack_bytes, thread_main, (start){run}.argument,
                       STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (thread)
        CloseHandle((HANDLE)thread);
    return thread != 0;
}

/* SwitchToThread() looks only at this processor's queue, and Sleep(0) at every one. */
void pobj_thread_yield(void)
{
    if (!SwitchToThread())
        Sleep(0);
}

void pobj_sleep(uint32_t microseconds)
{
    /* Sleep() lasts until the scheduler's next tick, which can be 15 ms away. */
    HANDLE timer =
        CreateWaitableTimerExW(NULL, NULL, CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, TIMER_ALL_ACCESS);
    LARGE_INTEGER from_now = {.QuadPart = -10 * (LONGLONG)microseconds};
    if (timer && SetWaitableTimer(timer, &from_now, 0, NULL, NULL, FALSE))
        WaitForSingleObject(timer, INFINITE);
    else
        Sleep(microseconds / 1000 + 1);
    if (timer)
        CloseHandle(timer);
}

double pobj_clock(void)
{
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (double)ticks.QuadPart / (double)per_second.QuadPart;
}

int pobj_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void))
{
    (void)before, (void)in_parent, (void)in_child;
    return 0;
}

#else

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

static void *thread_main(void *argument)
{
    (start){.argument = argument}.run();
    return NULL;
}

bool pobj_thread_start(void (*run)(void), size_t stack_bytes)
{
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0)
        return false;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    /* A new thread inherits the mask of the one that starts it. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, &attributes, thread_main, (start){run}.argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

void pobj_thread_yield(void) { sched_yield(); }

void pobj_sleep(uint32_t microseconds)
{
    struct timespec span = {.tv_sec = microseconds / 1000000,
                            .tv_nsec = microseconds % 1000000 * 1000L};
    nanosleep(&span, NULL);
}

double pobj_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int pobj_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void))
{
    return pthread_atfork(before, in_parent, in_child);
}

#endif
