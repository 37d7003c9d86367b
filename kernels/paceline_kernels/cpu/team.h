#pragma once

typedef void Task(const void *job, long index);

// Run task(job, 0) ... task(job, count - 1) in any order, on all threads if `parallel`.
void run_tasks(Task *task, const void *job, long count, int parallel);
