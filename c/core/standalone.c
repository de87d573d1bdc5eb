/* The host of a program that has no Python. No object ever gets a wrapper there, so only the hooks
 * about threads and destructors are reached. */
#include "core.h"

#ifdef POBJ_STANDALONE

static _Noreturn void no_host(void) { pobj_fatal("a wrapper in a program with no Python", NULL); }

bool pobj_host_attached(void) { return true; } /* so nothing is ever deferred */

void pobj_host_run(void (*hook)(pobj_object *), pobj_object *object, bool detached)
{
    (void)detached;
    hook(object);
}

void pobj_host_wake(void) { no_host(); }
bool pobj_host_pin(void *wrapper) { (void)wrapper, no_host(); }
void pobj_host_unpin(void *wrapper) { (void)wrapper, no_host(); }
void pobj_host_make_weakref(pobj_object *object) { (void)object, no_host(); }
bool pobj_host_revive(pobj_object *object) { (void)object, no_host(); }
bool pobj_host_condemned(pobj_object *object) { (void)object, no_host(); }

#endif
