/* What handles need of the operating system beyond the core's platform.c: the dynamic loader, and
 * the delivery of signals. Only the main thread saves and restores signal actions. */
#include "support.h"

#include <signal.h>

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

void keep_library_loaded(uintptr_t address)
{
    HMODULE library;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                       (LPCWSTR)address, &library);
}

/* A signal has only a handler here, and Python's is what will be put back. */
void save_signal_action(int number) { (void)number; }
void restore_signal_action(int number) { (void)number; }

#else

#include <dlfcn.h>

void keep_library_loaded(uintptr_t address)
{
    Dl_info found;
    if (dladdr((void *)address, &found) && found.dli_fname &&
        !dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD))
        dlerror(); /* it is the program itself, and the next dlsym() must not report that */
}

static struct sigaction actions[NSIG];

void save_signal_action(int number) { sigaction(number, NULL, &actions[number]); }
void restore_signal_action(int number) { sigaction(number, &actions[number], NULL); }

#endif
