/* Floor 4: what Python and other extensions see. c/handles builds on this, and module.c on that. */
#ifndef POBJ_RUNTIME_H
#define POBJ_RUNTIME_H

#include "collector.h"

/* ---- field.c, member.c, box.c, containers.c, ref.c ---- */

extern PyTypeObject Field_Type, WeakField_Type, Member_Type, Box_Type, ListBase_Type, SetBase_Type,
    Ref_Type, Lease_Type, WeakRef_Type;
/* A callable that owns a strong reference, which it drops only if it is called or ended. */
PyObject *lease_new(pobj_object *target);
void lease_end(PyObject *lease);
/* The descriptors of what a native type declares. */
PyObject *declared_field_descriptor(const pobj_type *type, const pobj_slot *slot);
PyObject *member_descriptor(const pobj_type *type, const pobj_slot *slot);
/* Consumes a wrapper, and gives what it holds if it is a box. NULL passes through. */
PyObject *unbox(PyObject *wrapper);
/* -1 with the error for a store to a read-only attribute. */
int refuse_store(PyObject *instance, const char *name);

/* ---- attributes.c ---- */

extern PyMethodDef class_functions[];

/* ---- pointers.c ---- */

typedef enum { FORM_INT = 1, FORM_CTYPES = 2, FORM_CFFI = 4 } pointer_form;

extern PyMethodDef pointer_functions[];
/* The address in a cdata, a ctypes pointer, an int or None. Its form, or -1 with an exception. */
int read_pointer(PyObject *value, uintptr_t *address);
/* ffi.gc(cdata, destructor), for what read_pointer has found to be a cdata. */
PyObject *cffi_gc(PyObject *cdata, PyObject *destructor);

/* ---- census.c ---- */

extern PyMethodDef census_functions[];
/* ---- capsules.c ---- */

int add_capsules(PyObject *module);

#endif
