/* Whether a program shares its tasks or runs them all itself. The results are the same, so the clock decides.

   What it costs to move data between cores depends on where the system has put the threads, and on whether they have
   gone to sleep since the last call. Both change while a program runs, so the other way gets a trial now and then. */
enum {
    warming_nanoseconds = 2500000, /* Not counted after a change: a core that has slept is slow for nearly so long. */
    window_nanoseconds = 1000000,  /* Calls are averaged over this long. */
    lengthy_nanoseconds = 2000000, /* A call that has always taken this long is not tried alone. */
    least_patience = 8,            /* The next trial waits so many times as long as one takes. */
    most_patience = 128
};

static void change_way(gk_runtime *runtime) {
    runtime->parallel = runtime->parallel == gk_serial ? gk_parallel : gk_serial;
    runtime->pacing.warming = 0;
}

static void end_trial(gk_runtime *runtime, int64_t mean) {
    gk_pacing *pacing = &runtime->pacing;
    /* Sharing occupies more cores, so it has to be clearly quicker. */
    const int wins = 100 * mean < (runtime->parallel == gk_serial ? 102 : 94) * pacing->usual;
    if (wins) pacing->patience = least_patience;
    else if (pacing->patience < most_patience) pacing->patience *= 4;
    pacing->until_trial = pacing->patience * (pacing->warming + pacing->counted);
    pacing->other = wins ? pacing->usual : mean;
    pacing->is_trial = 0;
    if (wins) pacing->usual = mean;
    else change_way(runtime);
}

static void end_window(gk_runtime *runtime, int64_t mean) {
    gk_pacing *pacing = &runtime->pacing;
    if (!pacing->patience) {
        pacing->usual = mean, pacing->patience = 4 * least_patience;
        pacing->until_trial = least_patience * (warming_nanoseconds + window_nanoseconds + 8 * mean);
    }
    /* One interruption must not look like a lasting change. */
    pacing->usual += ((mean < 2 * pacing->usual ? mean : 2 * pacing->usual) - pacing->usual) / 4;
    pacing->until_trial -= pacing->counted;
    const int is_due = pacing->until_trial < 0 || (pacing->other && 10 * pacing->usual > 12 * pacing->other);
    if (is_due && (pacing->other || pacing->usual < lengthy_nanoseconds)) {
        pacing->is_trial = 1;
        change_way(runtime);
    }
}

GK_EXPORT void gk_pace(gk_runtime *runtime, int64_t nanoseconds) {
    gk_pacing *pacing = &runtime->pacing;
    if (pacing->warming < warming_nanoseconds) {
        pacing->warming += nanoseconds;
        return;
    }
    pacing->calls++;
    if ((pacing->counted += nanoseconds) < window_nanoseconds) return;
    (pacing->is_trial ? end_trial : end_window)(runtime, pacing->counted / pacing->calls);
    pacing->counted = pacing->calls = 0;
}
