// Runs C code under Relacy, which explores what weak memory orders allow.
//
// The C is compiled as it is, with -fsanitize=thread. That turns each atomic operation and each
// plain access into a call, and this file answers those calls in place of ThreadSanitizer. Each
// address is given a Relacy variable when it is first used.
#include <relacy/relacy.hpp>

#undef malloc
#undef free

#include "bridge.h"

// The C code's thread-local variables lie in this section. Relacy's threads are fibers, so its
// contents are exchanged whenever another one gets to run.
extern "C" char __start_fibers[], __stop_fibers[];

namespace {

enum { ATOMICS = 64, PLAINS = 384, ARENA = 4096, FIBER_BYTES = 256 };

struct atomic_cell {
    const volatile void *address;
    uint64_t first;            // what lay there when the cell was given out
    rl::atomic<uint64_t> diff; // the value's exclusive or with that, so every cell can start at 0
};

struct plain_cell {
    const volatile void *address;
    rl::var<char> shadow;
};

struct world : rl::test_suite<world, FIBERS> {
    atomic_cell atomics[ATOMICS];
    plain_cell plains[PLAINS];
    size_t atomic_count = 0, plain_count = 0;
    alignas(16) char arena[ARENA]; // never reused, so that a use after free shows
    bool freed[ARENA] = {};
    size_t allocated = 0, blocks = 0;
    char locals[FIBERS + 1][FIBER_BYTES] = {};
    unsigned running = FIBERS; // whose thread-local variables are in the section

    void before();
    void thread(unsigned index);
    void after();
} *now;

const scenario *chosen;

void become(unsigned index)
{
    size_t size = __stop_fibers - __start_fibers;
    RL_ASSERT(size <= FIBER_BYTES);
    memcpy(now->locals[now->running], __start_fibers, size);
    memcpy(__start_fibers, now->locals[now->running = index], size);
}

// Any atomic operation may let other fibers run first.
struct scheduled {
    unsigned self = now->running;
    ~scheduled()
    {
        if (now->running != self)
            become(self);
    }
};

void world::before()
{
    now = this;
    memset(__start_fibers, 0, __stop_fibers - __start_fibers);
    for (atomic_cell &cell : atomics)
        cell.diff($).store(0, rl::mo_relaxed);
    for (plain_cell &cell : plains)
        cell.shadow($) = 0;
    chosen->before();
}

void world::thread(unsigned index)
{
    become(index);
    chosen->thread(index);
}

void world::after()
{
    become(FIBERS);
    chosen->after();
    RL_ASSERT(blocks == 0);
    now = nullptr;
}

bool is_in(const volatile void *address, const void *start, size_t size)
{
    return uintptr_t(address) - uintptr_t(start) < size;
}

void access(const volatile void *address, bool writes)
{
    // Each fiber's stack is its own, and the next iteration's fibers reuse them.
    if (!now || is_in(address, __start_fibers, __stop_fibers - __start_fibers) ||
        is_in(address, __builtin_frame_address(0), 8192))
        return;
    if (is_in(address, now->arena, ARENA))
        RL_ASSERT(!now->freed[uintptr_t(address) - uintptr_t(now->arena)]);
    plain_cell *cell = now->plains, *end = cell + now->plain_count;
    while (cell < end && cell->address != address)
        cell++;
    if (cell == end) {
        RL_ASSERT(now->plain_count++ < PLAINS);
        cell->address = address;
    }
    if (writes)
        cell->shadow($) = 0;
    else
        cell->shadow($).load();
}

template <class T> atomic_cell &cell_at(const volatile T *address)
{
    access(address, false); // against its initialisation and its free, which are plain writes
    atomic_cell *cell = now->atomics, *end = cell + now->atomic_count;
    while (cell < end && cell->address != address)
        cell++;
    if (cell == end) {
        RL_ASSERT(now->atomic_count++ < ATOMICS);
        cell->address = address;
        cell->first = *address;
    }
    return *cell;
}

rl::memory_order order(int given)
{
    static const rl::memory_order orders[] = {rl::mo_relaxed, rl::mo_acquire, rl::mo_acquire,
                                              rl::mo_release, rl::mo_acq_rel, rl::mo_seq_cst};
    return orders[given & 7];
}

template <class T> T load(const volatile T *address, int how)
{
    scheduled turn;
    atomic_cell &cell = cell_at(address);
    return T(cell.diff.load(order(how), $) ^ cell.first);
}

template <class T> void store(volatile T *address, T value, int how)
{
    scheduled turn;
    atomic_cell &cell = cell_at(address);
    cell.diff.store(value ^ cell.first, order(how), $);
    *address = value; // for the next iteration's cell
}

template <class T> bool swap_if(volatile T *address, T *expected, T value, int how, int otherwise)
{
    scheduled turn;
    atomic_cell &cell = cell_at(address);
    uint64_t seen = *expected ^ cell.first;
    bool done = cell.diff.compare_exchange_strong(seen, value ^ cell.first, order(how), $,
                                                  order(otherwise), $);
    if (done)
        *address = value;
    else
        *expected = T(seen ^ cell.first);
    return done;
}

// Only the attempt that succeeds orders anything, so this is one read-modify-write.
template <class T, class Change> T modify(volatile T *address, int how, Change change)
{
    T old = *address;
    while (!swap_if(address, &old, T(change(old)), how, __ATOMIC_RELAXED)) {
    }
    return old;
}

} // namespace

#define MODIFY(bits, name, result)                                                                 \
    uint##bits##_t __tsan_atomic##bits##_##name(volatile uint##bits##_t *at, uint##bits##_t value, \
                                                int how)                                           \
    {                                                                                              \
        return modify(at, how, [=]([[maybe_unused]] uint##bits##_t old) { return result; });       \
    }
#define SWAP_IF(bits, strength)                                                                    \
    bool __tsan_atomic##bits##_compare_exchange_##strength(                                        \
        volatile uint##bits##_t *at, uint##bits##_t *expected, uint##bits##_t value, int how,      \
        int otherwise)                                                                             \
    {                                                                                              \
        return swap_if(at, expected, value, how, otherwise);                                       \
    }
// clang-format off
#define ATOMICS_OF(bits)                                                                           \
    uint##bits##_t __tsan_atomic##bits##_load(const volatile uint##bits##_t *at, int how)          \
    {                                                                                              \
        return load(at, how);                                                                      \
    }                                                                                              \
    void __tsan_atomic##bits##_store(volatile uint##bits##_t *at, uint##bits##_t value, int how)   \
    {                                                                                              \
        store(at, value, how);                                                                     \
    }                                                                                              \
    MODIFY(bits, exchange, value)                                                                  \
    MODIFY(bits, fetch_add, old + value)                                                           \
    MODIFY(bits, fetch_sub, old - value)                                                           \
    MODIFY(bits, fetch_or, old | value)                                                            \
    MODIFY(bits, fetch_and, old & value)                                                           \
    SWAP_IF(bits, weak)                                                                            \
    SWAP_IF(bits, strong)
#define PLAIN(bytes)                                                                               \
    void __tsan_read##bytes(void *at) { access(at, false); }                                       \
    void __tsan_write##bytes(void *at) { access(at, true); }

extern "C" {

ATOMICS_OF(8)
ATOMICS_OF(32)
ATOMICS_OF(64)
PLAIN(1) PLAIN(2) PLAIN(4) PLAIN(8) PLAIN(16)

void __tsan_read_range(char *at, size_t size)
// clang-format on
{
    for (size_t i = 0; i < size; i += 4)
        access(at + i, false);
}

void __tsan_write_range(char *at, size_t size)
{
    for (size_t i = 0; i < size; i += 4)
        access(at + i, true);
}

void __tsan_init() {}
void __tsan_func_entry(void *) {}
void __tsan_func_exit() {}
void __tsan_atomic_signal_fence(int) {}

void *bridge_malloc(size_t size)
{
    char *block = now->arena + now->allocated + 16;
    RL_ASSERT((now->allocated += 16 + (size + 15) / 16 * 16) <= ARENA);
    memcpy(block - 16, &size, sizeof size);
    now->blocks++;
    return block;
}

void bridge_free(void *block)
{
    size_t size;
    memcpy(&size, static_cast<char *>(block) - 16, sizeof size);
    for (size_t i = 0; i < now->plain_count; i++)
        if (is_in(now->plains[i].address, block, size))
            access(now->plains[i].address, true);
    memset(now->freed + (static_cast<char *>(block) - now->arena), true, size);
    now->blocks--;
}

void bridge_yield(void)
{
    scheduled turn;
    rl::yield(1, $);
}

unsigned bridge_fiber(void) { return now->running; }
unsigned bridge_random(unsigned limit) { return rl::rand(limit); }
void bridge_fail(void) { RL_ASSERT(!"a check in the C code failed"); }
}

// Arguments: the scenario's name, and how many schedules to try.
int main(int, char **arguments)
{
    for (chosen = scenarios; strcmp(chosen->name, arguments[1]) != 0;)
        chosen++;
    rl::test_params settings;
    settings.iteration_count = strtoull(arguments[2], nullptr, 10);
    settings.execution_depth_limit = 20000;
    settings.search_type = rl::sched_random;
    // After a fault Relacy would run the schedule again to print it, but the C code's static
    // variables are then in no state to. So it keeps the history as it goes.
    settings.collect_history = true;
    return !rl::simulate<world>(settings);
}
