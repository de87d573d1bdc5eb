/* What c/python needs of c/tensor beyond the public functions. */
#ifndef POBJ_TENSOR_H
#define POBJ_TENSOR_H

#include "../core/core.h"

#include <pyobjpreserve_unstable.h> /* whose structs begin with the core's */

/* 0 if dtype is not one. */
size_t pobj_itemsize(int dtype);
/* As in pobj_unstable_table. */
bool pobj_claim_annex(const pobj_annex *hooks);

#endif
