// A work-stealing scheduler on a team of PyTorch's OpenMP threads.
//
// An OpenMP parallel region ends only when every thread has reached it, which takes a time slice if another
// process has that thread's core. So one region lasts for many kernels. Its first thread, the leader, publishes
// each kernel's tasks, and waits only for the tasks that other threads have already begun.
#include "team.h"

#include <sched.h>
#include <stdatomic.h>

#include "vector.h"

// library.py points these into PyTorch. Linking OpenMP could bring in a second runtime, with rival threads.
void (*parallel_region)(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
int (*thread_count)(void), (*thread_number)(void);

enum { MAX_THREADS = 256, SPINS_PER_YIELD = 4096 };

// A thread starts on its own range of neighbouring tasks, to stream through memory, and then steals from others.
typedef struct {
    _Alignas(128) atomic_long next;
    long end;
} TaskRange;

typedef struct {
    void (*lead)(void *), *argument;
    Task *task;
    const void *job;
    int size;
    atomic_long round;  // odd while workers may take tasks
    atomic_int busy_workers, stopped;
    TaskRange ranges[MAX_THREADS];
} Team;

static _Thread_local Team *current_team;

static void spin_wait(unsigned *spins) {
    if (++*spins % SPINS_PER_YIELD == 0) sched_yield();  // the thread that we wait for may need this core
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void run_ranges(Team *team, int thread) {
    for (int turn = 0; turn < team->size; turn++) {
        TaskRange *range = &team->ranges[(thread + turn) % team->size];
        for (long index; range->next < range->end && (index = range->next++) < range->end;)
            team->task(team->job, index);
    }
}

static void worker_loop(Team *team, int thread) {
    long finished = 0;
    for (unsigned spins = 0; !team->stopped; spin_wait(&spins)) {
        long round = team->round;
        if (round % 2 == 0 || round == finished) continue;
        team->busy_workers++;
        if (team->round == round) run_ranges(team, thread);
        team->busy_workers--;
        finished = round, spins = 0;
    }
}

static void region_body(void *argument) {
    Team *team = argument;
    if (thread_number()) {
        worker_loop(team, thread_number());
    } else {
        current_team = team;
        team->lead(team->argument);
        current_team = 0, team->stopped = 1;
    }
}

// Call `lead` on this thread, while the team's other threads wait for the tasks that it runs.
void with_team(void (*lead)(void *), void *argument) {
    if (current_team) {
        lead(argument);
        return;
    }
    Team team = {lead, argument, .size = min(thread_count(), MAX_THREADS)};
    parallel_region(region_body, &team, team.size, 0);
}

typedef struct {
    Task *task;
    const void *job;
    long count;
} TaskList;

static void distribute(void *argument) {
    TaskList *list = argument;
    Team *team = current_team;
    team->task = list->task, team->job = list->job;
    for (int thread = 0; thread < team->size; thread++) {
        TaskRange *range = &team->ranges[thread];
        atomic_store_explicit(&range->next, list->count * thread / team->size, memory_order_relaxed);
        range->end = list->count * (thread + 1) / team->size;
    }
    team->round++;
    run_ranges(team, 0);
    team->round++;
    for (unsigned spins = 0; team->busy_workers;) spin_wait(&spins);
}

void run_tasks(Task *task, const void *job, long count, int parallel) {
    if (parallel && count > 1)
        with_team(distribute, &(TaskList){task, job, count});
    else
        for (long index = 0; index < count; index++) task(job, index);
}
