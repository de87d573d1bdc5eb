// Lets nanobind's functions take and return a pobj::ptr<T>. Call pobj_import() in your module.
#ifndef PYOBJPRESERVE_NANOBIND_HPP
#define PYOBJPRESERVE_NANOBIND_HPP

#include <nanobind/nanobind.h>

#include "pyobjpreserve.hpp"

namespace nanobind::detail {

template <class Pointee> struct type_caster<pobj::ptr<Pointee>> {
    NB_TYPE_CASTER(pobj::ptr<Pointee>, const_name("pyobjpreserve.Object"))

    // nanobind passes None only to a parameter that allows it.
    template <class Flags> bool from_python(handle source, Flags, cleanup_list *) noexcept
    {
        if (source.is_none())
            return value.reset(), true;
        value = pobj::cast<Pointee>(pobj::ptr<>::steal(pobj_unwrap(source.ptr())));
        PyErr_Clear(); // nanobind goes on to the next overload, and words the error itself
        return bool(value);
    }

    static handle from_cpp(const Value &pointer, rv_policy, cleanup_list *) noexcept
    {
        return pointer ? pobj_wrap(pointer.object()) : none().release();
    }
};

} // namespace nanobind::detail

#endif
