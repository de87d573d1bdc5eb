// Owning pointers and classes for C++17, over the C interface. The thread rules of pyobjpreserve.h
// apply.
//
// T is pobj_object, a standard-layout struct whose first member is one, or a class derived from
// pobj::object. As with shared_ptr, threads may share the object but not one pointer variable that
// changes. The collector cannot see these pointers, so a cycle through one is never freed. A
// pobj::field or a pobj::vector has neither limit.
#ifndef PYOBJPRESERVE_HPP
#define PYOBJPRESERVE_HPP

#include <functional>
#include <type_traits>
#include <utility>

#include "pyobjpreserve.h"

namespace pobj {

class object;

namespace detail {

// The native object of a C++ class. The instance lies behind it, in the same block.
struct cell {
    pobj_object head;
    object *instance; // null before its construction ends, and once its destruction begins
};

template <class T> constexpr bool is_class = std::is_base_of_v<object, T>;

} // namespace detail

// One strong reference, or none.
template <class T = pobj_object> class ptr {
  public:
    constexpr ptr() noexcept = default;
    constexpr ptr(decltype(nullptr)) noexcept {}
    ptr(const ptr &other) noexcept : object_(other.object_) { pobj_retain(object_); }
    ptr(ptr &&other) noexcept : object_(other.detach()) {}
    template <class U, std::enable_if_t<
                           std::disjunction_v<std::is_same<T, pobj_object>,
                                              std::conjunction<std::is_convertible<U *, T *>,
                                                               std::is_base_of<pobj::object, T>>>,
                           int> = 0>
    ptr(ptr<U> derived) noexcept : object_(derived.detach())
    {
    }
    ~ptr()
    {
        if (object_) // an empty pointer needs no pobj_import()
            pobj_release(object_);
    }

    // The old object is released last, so its destructor finds this pointer already changed.
    ptr &operator=(ptr other) noexcept
    {
        std::swap(object_, other.object_);
        return *this;
    }

    // Takes over a reference that the caller owns, such as any result marked "owned".
    [[nodiscard]] static ptr steal(pobj_object *owned) noexcept
    {
        ptr result;
        result.object_ = owned;
        return result;
    }

    // Adds a reference of its own.
    [[nodiscard]] static ptr borrow(pobj_object *borrowed) noexcept
    {
        pobj_retain(borrowed);
        return steal(borrowed);
    }

    // Hands the reference to the caller, and is left empty.
    [[nodiscard]] pobj_object *detach() noexcept { return std::exchange(object_, nullptr); }
    void reset() noexcept { *this = nullptr; }

    // Borrowed, for passing to the C functions.
    pobj_object *object() const noexcept { return object_; }
    T *get() const noexcept
    {
        if constexpr (detail::is_class<T>) {
            return object_ ? static_cast<T *>(reinterpret_cast<detail::cell *>(object_)->instance)
                           : nullptr;
        } else {
            static_assert(std::is_standard_layout_v<T> && sizeof(T) >= sizeof(pobj_object),
                          "T must derive from pobj::object, or be a standard-layout struct whose "
                          "first member is a pobj_object");
            return reinterpret_cast<T *>(object_);
        }
    }
    T *operator->() const noexcept { return get(); }
    T &operator*() const noexcept { return *get(); }
    explicit operator bool() const noexcept { return object_ != nullptr; }

    friend bool operator==(const ptr &a, const ptr &b) noexcept { return a.object_ == b.object_; }
    friend bool operator!=(const ptr &a, const ptr &b) noexcept { return a.object_ != b.object_; }

  private:
    pobj_object *object_ = nullptr;
};

// One weak reference, or none.
template <class T = pobj_object> class weak_ptr {
  public:
    constexpr weak_ptr() noexcept = default;
    weak_ptr(const ptr<T> &to) noexcept : object_(to.object()) { pobj_weak_retain(object_); }
    weak_ptr(const weak_ptr &other) noexcept : object_(other.object_) { pobj_weak_retain(object_); }
    weak_ptr(weak_ptr &&other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
    ~weak_ptr()
    {
        if (object_)
            pobj_weak_release(object_);
    }

    weak_ptr &operator=(weak_ptr other) noexcept
    {
        std::swap(object_, other.object_);
        return *this;
    }

    void reset() noexcept { *this = weak_ptr(); }
    // Empty if the object is gone. May wait for the interpreter.
    [[nodiscard]] ptr<T> lock() const noexcept { return ptr<T>::steal(pobj_upgrade(object_)); }

  private:
    pobj_object *object_ = nullptr;
};

} // namespace pobj

template <class T> struct std::hash<pobj::ptr<T>> {
    size_t operator()(const pobj::ptr<T> &pointer) const noexcept
    {
        return std::hash<pobj_object *>()(pointer.object());
    }
};

#include "pyobjpreserve_classes.hpp"

#endif
