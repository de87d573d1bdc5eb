/* G9: a child can use every object, the registry and the deferred queue, whatever the parent's
 * other threads were in the middle of. */
#include "harness.h"

#include <sys/wait.h>
#include <unistd.h>

enum { ITERATIONS_PER_FORK = 200, HANG_SECONDS = 20 };

static pobj_object *owner, *list;
static _Atomic bool done;

static void use_everything(void)
{
    pobj_object *fresh = node_maybe_wrapped(1);
    pobj_field_store(owner, &as_node(owner)->child, fresh);
    CHECK(pobj_keyed_store(owner, 1 + random_below(64), fresh, false) == POBJ_OK);
    CHECK(pobj_list_append(list, fresh) == POBJ_OK);
    pobj_release(fresh);
    /* In a child, a pop that the fork cut short can have left a hole. */
    pobj_object *got[] = {pobj_field_load(owner, &as_node(owner)->child), pobj_list_pop(list, 8)};
    for (size_t i = 0; i < 2; i++) {
        CHECK(!got[i] || node_value(got[i]) == 1);
        pobj_release(got[i]);
    }
    if (attached)
        drain();
}

static _Noreturn void child(void)
{
    alarm(HANG_SECONDS);
    for (int i = 0; i < 50; i++)
        use_everything();
    CHECK(pobj_deferred_settled(drain()));
    pobj_object **seized;
    size_t count;
    CHECK(pobj_registry_scan(seize, &seized, &count) == POBJ_OK);
    CHECK(count >= 2 && count <= pobj_live_count());
    for (size_t i = 0; i < count; i++)
        pobj_release(seized[i]);
    CHECK(pobj_list_clear(list) == POBJ_OK);
    _exit(0);
}

static void work(size_t thread, size_t forks)
{
    while (thread != 0 && !done)
        use_everything();
    for (size_t i = 0; thread == 0 && i < forks; i++) {
        drain();
        pid_t pid = fork();
        if (pid == 0)
            child();
        int status;
        CHECK(pid > 0 && waitpid(pid, &status, 0) == pid);
        CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 0);
    }
    done = true;
}

void stress(size_t iterations)
{
    owner = node_new(0);
    CHECK(list = pobj_list_new());
    race(work, iterations / ITERATIONS_PER_FORK + 1);
    pobj_release(owner);
    pobj_release(list);
}
