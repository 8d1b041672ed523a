// Every part of the C interface. docs/embedding.md has the commands that build and run it.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpt.h"

enum { CROWD = 4, BUDGET = 16 };

static void check(GptError error) {
    if (error != GPT_ERROR_NONE) {
        fprintf(stderr, "error: %s\n", gpt_error_message());
        exit(1);
    }
}

static void expect(bool holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "error: expected %s\n", what);
        exit(1);
    }
}

static GptModel *load(const char *path) {
    FILE *file = fopen(path, "rb");
    expect(file && fseek(file, 0, SEEK_END) == 0, "a model file");
    size_t len = (size_t)ftell(file);
    uint8_t *bytes = malloc(len);
    rewind(file);
    expect(bytes && fread(bytes, 1, len, file) == len, "a readable file");
    fclose(file);

    GptModel *model;
    check(gpt_model_load(bytes, len, &model));
    free(bytes);
    return model;
}

// A game would take one step a frame.
static void finish(GptGenerator *generator, GptHook hook, void *context) {
    size_t ran;
    do check(gpt_step(generator, BUDGET, hook, context, &ran));
    while (ran > 0);
}

static void seed(GptGenerator *generator, size_t speaker, uint64_t number) {
    GptSampling sampling = gpt_sampling_default();
    sampling.seed = number;
    check(gpt_set_sampling(generator, speaker, &sampling));
}

// Speaker 0 reads the prompt once, and the others fork from it. The last is a saved copy of the first.
static void crowd_talks(GptGenerator *generator) {
    check(gpt_stop_at(generator, "\n"));
    check(gpt_block(generator, "villain\nmurder"));
    check(gpt_allow(generator, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ ,.!?'"));
    check(gpt_feed(generator, 0, "First Citizen:\n"));
    finish(generator, NULL, NULL);
    for (size_t speaker = 1; speaker < CROWD; speaker++) {
        check(gpt_fork(generator, 0, speaker));
        seed(generator, speaker, speaker);
        check(gpt_speak(generator, speaker, 10, 80, false));
    }
    check(gpt_step(generator, BUDGET, NULL, NULL, NULL));

    uint8_t saved[1024];
    size_t len;
    check(gpt_save(generator, 1, saved, sizeof saved, &len));
    check(gpt_restore(generator, CROWD, saved, len));
    finish(generator, NULL, NULL);

    char lines[CROWD + 1][128];
    for (size_t speaker = 1; speaker <= CROWD; speaker++) {
        GptStatus status;
        check(gpt_read(generator, speaker, lines[speaker], sizeof lines[speaker], NULL));
        check(gpt_status(generator, speaker, &status));
        printf("%zu: %s%s\n", speaker, lines[speaker], status == GPT_STATUS_LENGTH ? "..." : "");
    }
    expect(strlen(lines[1]) >= 10 && strcmp(lines[1], lines[CROWD]) == 0, "the saved speaker to say the same");
}

static float score(GptGenerator *generator, const char *line) {
    float log_probability;
    check(gpt_start_score(generator, 0, line));
    finish(generator, NULL, NULL);
    check(gpt_score(generator, 0, &log_probability, NULL));
    printf("%6.1f %s\n", log_probability, line);
    return log_probability;
}

static void hash_logits(void *context, size_t speaker, float *logits, size_t count) {
    (void)speaker;
    for (size_t index = 0; index < count; index++) {
        uint32_t *hash = context, word;
        memcpy(&word, &logits[index], sizeof word);
        *hash = (*hash ^ word) * 0x01000193;
    }
}

// Every platform prints the same number.
static void prove_exactness(GptGenerator *generator) {
    uint32_t hash = 0x811c9dc5;
    check(gpt_clear_rules(generator));
    check(gpt_block(generator, "the"));
    check(gpt_clear(generator, 0));
    check(gpt_feed(generator, 0, "ROMEO:"));
    seed(generator, 0, 7);
    check(gpt_speak(generator, 0, 0, 200, false));
    finish(generator, hash_logits, &hash);
    printf("hash %08x\n", hash);
}

int main(int count, char **arguments) {
    expect(count == 2, "one argument, a model file");
    GptModel *model = load(arguments[1]);
    GptOptions options = gpt_options_default();
    options.speakers = CROWD + 1;
    options.window = 64;
    options.half_cache = options.exact = true;

    GptGenerator *generator;
    size_t bytes;
    check(gpt_generator_bytes(model, &options, &bytes));
    check(gpt_generator_new(model, &options, &generator));
    printf("the generator takes %zu bytes\n", bytes);
    expect(gpt_model_load((const uint8_t *)"no", 2, &model) == GPT_ERROR_MODEL, "junk to be refused");
    gpt_model_free(model);

    crowd_talks(generator);
    expect(score(generator, "We are all resolved.") > score(generator, "Ew rae lla rseovled."), "English to win");
    prove_exactness(generator);

    expect(gpt_feed(generator, 0, "caf\xc3\xa9") == GPT_ERROR_UNKNOWN_CHARACTERS, "an unknown character");
    printf("as expected, %s\n", gpt_error_message());
    expect(gpt_feed(generator, 0, NULL) == GPT_ERROR_ARGUMENT && gpt_fork(NULL, 0, 1) == GPT_ERROR_ARGUMENT, "nulls to be refused");
    expect(gpt_restore(generator, 0, (const uint8_t *)"\1no", 3) == GPT_ERROR_SAVED, "junk not to be restored");
    gpt_generator_free(generator);
    return 0;
}
