/* The library in a program with no Python. */
#include <pyobjpreserve.h>

typedef struct {
    pobj_object head;
    pobj_field next;
} link;

static int destroyed;

static void destroy(pobj_object *self) { destroyed += self != NULL; }

int main(void)
{
    const pobj_slot slots[] = {POBJ_EDGE(link, next, 0), POBJ_DESTROY(destroy),
                               POBJ_OPTIONS(POBJ_DESTROY_ATTACHED), POBJ_SLOTS_END};
    const pobj_type *type = pobj_type_define("program.Link", sizeof(link), slots, NULL);
    pobj_object *first = pobj_new(type), *second = pobj_new(type), *set = pobj_set_new();
    pobj_field_store(first, &((link *)first)->next, second);
    pobj_weak_retain(second);
    pobj_set_add(set, first);
    pobj_release(first);
    pobj_release(second);
    if (destroyed)
        return 1;
    pobj_release(set);
    int revived = pobj_upgrade(second) != NULL;
    pobj_weak_release(second);
    printf("destroyed %d of 2\n", destroyed);
    return revived || pobj_live_count();
}
