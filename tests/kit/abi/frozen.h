/* What the record of a release is written in. It compiles only if the headers on the include path
 * still serve a module that was built for that release. */
#include <pyobjpreserve.h>

#define CONSTANT(name, value) _Static_assert(name == value, #name " has another value");

#define SIZE(type, size) _Static_assert(sizeof(type) == size, #type " has another size");

#define MEMBER(type, name, offset, ...)                                                            \
    _Static_assert(offsetof(type, name) == offset, #type "." #name " has moved");                  \
    _Static_assert(__builtin_types_compatible_p(__typeof__(((type *)0)->name), __VA_ARGS__),       \
                   #type "." #name " has another type");

#define TABLE(capsule, version, size)                                                              \
    _Static_assert(__builtin_strcmp(POBJ_CAPSULE_NAME, capsule) == 0, "the capsule has moved");    \
    _Static_assert(POBJ_API_VERSION >= version, "POBJ_API_VERSION has gone down");                 \
    _Static_assert(sizeof(pobj_table) == size || POBJ_API_VERSION > version,                       \
                   "the table has grown, so POBJ_API_VERSION must too");
