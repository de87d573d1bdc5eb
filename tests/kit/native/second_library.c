/* A shared library that knows no Python, and gets the table from the module that loads it. */
#include <pyobjpreserve.h>

int second_setup(const pobj_table *table) { return pobj_use_table(table); }

size_t second_live_count(void) { return pobj_live_count(); }
