// Part of pyobjpreserve.hpp: C++ classes as native objects, and members that the collector sees.
#ifndef PYOBJPRESERVE_HPP
#error "include pyobjpreserve.hpp instead"
#endif

#include <atomic>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <typeinfo>
#include <vector>

namespace pobj {

// The native type of T. define<T>() sets it for a class; for a struct, store yours to use
// cast<T>().
template <class T> inline std::atomic<const pobj_type *> type{nullptr};

namespace detail {

class edges;
struct hooks;

// The native object for which make() is constructing an instance on this thread.
inline thread_local pobj_object *being_made = nullptr;

class lock {
  public:
    explicit lock(pobj_object *held) noexcept : held_(held) { pobj_object_lock(held_); }
    lock(const lock &) = delete;
    ~lock() { pobj_object_unlock(held_); }

  private:
    pobj_object *held_;
};

} // namespace detail

// The base of a class that make() can create. It must not be a virtual base.
class object {
  public:
    object(const object &) = delete;
    object &operator=(const object &) = delete;
    virtual ~object() = default;

    // Borrowed. A constructor or a destructor must not retain or wrap it.
    pobj_object *native() const noexcept { return native_; }

  protected:
    object() : native_(std::exchange(detail::being_made, nullptr))
    {
        if (!native_)
            throw std::logic_error("create a pobj::object with pobj::make()");
    }

  private:
    friend class detail::edges;
    friend struct detail::hooks;
    pobj_object *native_;
    detail::edges *edges_ = nullptr; // under the native object's lock
};

namespace detail {

// A member that holds edges. It is on its owner's list for as long as it exists.
class edges {
  public:
    edges(const edges &) = delete;
    edges &operator=(const edges &) = delete;

  protected:
    edges(object *owner, const char *label) : owner_(owner), label_(label)
    {
        lock guard(owner_->native_);
        next_ = std::exchange(owner_->edges_, this);
    }

    ~edges()
    {
        lock guard(owner_->native_);
        edges **link = &owner_->edges_;
        while (*link != this)
            link = &(*link)->next_;
        *link = next_;
    }

    pobj_object *native() const noexcept { return owner_->native_; }

    // These two need the lock.
    template <class T> static ptr<T> read(pobj_field edge) noexcept
    {
        return ptr<T>::steal(pobj_edge_target(pobj_edge_copy(edge)));
    }
    static pobj_field take(pobj_field &edge) noexcept
    {
        return pobj_edge_swap(&edge, pobj_field{});
    }

    pobj_field single_{};
    std::vector<pobj_field> many_;

  private:
    friend struct hooks;
    object *owner_;
    const char *label_;
    edges *next_;
};

struct hooks {
    static void destroy(pobj_object *self)
    {
        std::exchange(reinterpret_cast<cell *>(self)->instance, nullptr)->~object();
    }

    static void visit(pobj_object *self, pobj_visitor visitor, void *arg)
    {
        object *instance = reinterpret_cast<cell *>(self)->instance;
        for (edges *each = instance ? instance->edges_ : nullptr; each; each = each->next_) {
            visitor(&each->single_, each->label_, -1, arg);
            for (size_t i = 0; i < each->many_.size(); i++)
                visitor(&each->many_[i], each->label_, static_cast<int64_t>(i), arg);
        }
    }
};

inline const pobj_type *define_type(const char *name, const pobj_slot *slots)
{
    const char *why;
    const pobj_type *defined = pobj_type_define(name, sizeof(cell), slots, &why);
    if (!defined)
        throw std::invalid_argument(std::string("cannot define ") + name + ": " + why);
    return defined;
}

// The base of the native types of all classes. It has no hooks, so every module gets the same one.
inline const pobj_type *cell_type()
{
    static const pobj_slot slots[] = {POBJ_OPTIONS(POBJ_MADE_IN_C), POBJ_SLOTS_END};
    static const pobj_type *const defined = define_type("pyobjpreserve.CppObject1", slots);
    return defined;
}

} // namespace detail

// Names the native type of a class, so that a Python class can be tied to it. Call it before the
// first make<T>(), and after define<Base>(). `module` is as in POBJ_MODULE. The options are those
// of POBJ_OPTIONS; those about destruction are taken from the first base.
template <class T, class Base = object>
const pobj_type *define(const char *name, const char *module = nullptr, int options = 0)
{
    static_assert(detail::is_class<Base> && std::is_base_of_v<Base, T>,
                  "T must derive from Base, and Base from pobj::object");
    constexpr bool first = std::is_same_v<Base, object>;
    const pobj_slot slots[] = {
        POBJ_BASE(first ? detail::cell_type() : type<Base>.load()),
        POBJ_MODULE(module),
        POBJ_OPTIONS(options),
        POBJ_DESTROY(first ? &detail::hooks::destroy : nullptr),
        POBJ_VISIT(first ? &detail::hooks::visit : nullptr),
        POBJ_SLOTS_END,
    };
    return type<T> = detail::define_type(name, slots);
}

// Constructs a T as a native object. Throws what the constructor throws, or std::bad_alloc.
template <class T, class... Arguments> [[nodiscard]] ptr<T> make(Arguments &&...arguments)
{
    const pobj_type *kind = type<T>;
    if (!kind) { // a name that no other class has, even in another module
        std::string place = std::to_string(reinterpret_cast<uintptr_t>(&type<T>));
        kind = define<T>((typeid(T).name() + ("@" + place)).c_str());
    }
    size_t room = sizeof(T) + alignof(T) - 1;
    struct unpublished {
        pobj_object *native, *outer;
        ~unpublished()
        {
            detail::being_made = outer;
            if (native)
                pobj_discard(native);
        }
    } fresh{pobj_allocate(kind, room), detail::being_made};
    if (!fresh.native)
        throw std::bad_alloc();
    auto cell = reinterpret_cast<detail::cell *>(detail::being_made = fresh.native);
    void *place = cell + 1;
    cell->instance = ::new (std::align(alignof(T), sizeof(T), place, room))
        T(std::forward<Arguments>(arguments)...);
    pobj_publish(fresh.native);
    return ptr<T>::steal(std::exchange(fresh.native, nullptr));
}

// The same object as a T, or an empty pointer if it is not one.
template <class T, class U> [[nodiscard]] ptr<T> cast(ptr<U> from)
{
    bool fits = std::is_same_v<T, pobj_object>;
    if constexpr (detail::is_class<T>)
        fits = pobj_cast(from.object(), detail::cell_type()) &&
               dynamic_cast<T *>(reinterpret_cast<detail::cell *>(from.object())->instance);
    else if (!fits)
        fits = pobj_cast(from.object(), type<T>);
    return fits ? ptr<T>::steal(from.detach()) : nullptr;
}

// A new reference to an instance that make() has finished, as shared_from_this() would give.
template <class T> [[nodiscard]] ptr<T> share(T *instance) noexcept
{
    return ptr<T>::borrow(instance ? instance->native() : nullptr);
}

// One edge, as a member of a class: `pobj::field<Node> next{this, "next"};`. Each call is atomic.
// The kind is POBJ_STRONG_EDGE, POBJ_WEAK_EDGE or POBJ_OWNER_EDGE.
template <class T = pobj_object, int Kind = POBJ_STRONG_EDGE> class field : detail::edges {
  public:
    explicit field(object *owner, const char *label = "field") : edges(owner, label) {}
    ~field() { store(nullptr); }

    // May wait for the interpreter if the edge is weak.
    [[nodiscard]] ptr<T> load() const noexcept
    {
        pobj_field copy = (detail::lock(native()), pobj_edge_copy(single_));
        return ptr<T>::steal(pobj_edge_open(copy));
    }

    void store(const ptr<T> &value) noexcept
    {
        pobj_field edge = pobj_edge_new(value.object(), Kind);
        edge = (detail::lock(native()), pobj_edge_swap(&single_, edge));
        pobj_edge_drop(edge);
    }
};

// Strong edges in order, as a member of a class: `pobj::vector<Node> children{this, "children"};`.
// Each call is atomic. A destructor finds empty pointers where edges led round a cycle.
template <class T = pobj_object> class vector : detail::edges {
  public:
    explicit vector(object *owner, const char *label = "items") : edges(owner, label) {}
    ~vector() { clear(); }

    size_t size() const noexcept { return detail::lock(native()), many_.size(); }
    // These two throw std::out_of_range.
    [[nodiscard]] ptr<T> at(size_t index) const
    {
        return detail::lock(native()), read<T>(many_.at(index));
    }
    ptr<T> erase(size_t index)
    {
        detail::lock guard(native());
        auto item = ptr<T>::steal(pobj_edge_target(take(many_.at(index))));
        many_.erase(many_.begin() + static_cast<ptrdiff_t>(index));
        return item;
    }

    void push_back(const ptr<T> &item)
    {
        pobj_field edge = pobj_edge_new(item.object(), POBJ_STRONG_EDGE);
        try {
            detail::lock guard(native());
            many_.push_back(edge);
        } catch (...) {
            pobj_edge_drop(edge);
            throw;
        }
    }

    // The items at one moment.
    [[nodiscard]] std::vector<ptr<T>> items() const
    {
        std::vector<ptr<T>> copy;
        detail::lock guard(native());
        copy.reserve(many_.size());
        for (pobj_field edge : many_)
            copy.push_back(read<T>(edge));
        return copy;
    }

    void clear() noexcept
    {
        std::vector<pobj_field> old;
        {
            detail::lock guard(native());
            for (pobj_field &edge : many_)
                edge = take(edge);
            old.swap(many_);
        }
        for (pobj_field edge : old)
            pobj_edge_drop(edge);
    }
};

} // namespace pobj
