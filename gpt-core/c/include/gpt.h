/* gpt-core for C. docs/embedding.md is its manual. cbindgen writes this file from src/.
 *
 * A function that returns a GptError has given no result unless that is GPT_ERROR_NONE.
 * A null pointer is an error. Any other pointer must be valid for the call, and texts are UTF-8 that ends in a zero.
 * A model may be used from any threads at once, and a generator from one at a time. */

#ifndef GPT_H
#define GPT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// What went wrong. `gpt_error_message` says more.
typedef enum GptError {
  // Nothing did.
  GPT_ERROR_NONE,
  // A pointer is null, a text is not UTF-8, or a number is out of its range.
  GPT_ERROR_ARGUMENT,
  // The model cannot be read.
  GPT_ERROR_MODEL,
  // The text has characters that the model does not know.
  GPT_ERROR_UNKNOWN_CHARACTERS,
  // The system does not grant the memory.
  GPT_ERROR_MEMORY,
  // The buffer is too short.
  GPT_ERROR_BUFFER,
  // The bytes are no saved speaker of this model, window and cache.
  GPT_ERROR_SAVED,
  // A fault of this library. Free the generator.
  GPT_ERROR_INTERNAL,
} GptError;

// What a speaker is doing, or why its line is over.
typedef enum GptStatus {
  // It has been given no line since its text last changed.
  GPT_STATUS_IDLE,
  // Steps draw its line.
  GPT_STATUS_SPEAKING,
  // The line has its most tokens.
  GPT_STATUS_LENGTH,
  // The model has ended its text, or its item.
  GPT_STATUS_END,
  // A stop string came.
  GPT_STATUS_STOP,
  // The rules left no way to go on.
  GPT_STATUS_BLOCKED,
  // Steps score a text.
  GPT_STATUS_SCORING,
  // The score is ready.
  GPT_STATUS_SCORED,
} GptStatus;

// The texts of some speakers, on one model.
typedef struct GptGenerator GptGenerator;

// A model, which any number of generators can share.
typedef struct GptModel GptModel;

// How a generator runs. Start from `gpt_options_default`.
typedef struct GptOptions {
  // How many texts it holds at once, up to 4,096.
  size_t speakers;
  // The most tokens that the model sees, or 0 for its whole context.
  size_t window;
  // The threads that share each token's work, the caller's among them.
  size_t threads;
  // The most tokens that run at once.
  size_t prefill_batch;
  // The room for rules: each takes its characters and two more.
  size_t rules_len;
  // Keeps the cache in f16, in half the memory.
  bool half_cache;
  // Gives the same text on every platform.
  bool exact;
  // Leaves out characters that the model does not know, rather than refuse the text.
  bool skip_unknown;
} GptOptions;

// How tokens are chosen. Start from `gpt_sampling_default`.
typedef struct GptSampling {
  // Seeds the random numbers.
  uint64_t seed;
  // Keeps this many of the likeliest tokens. 0 keeps all.
  uint32_t top_k;
  // Divides the logits. 0 always takes the likeliest token.
  float temperature;
  // Keeps the fewest likeliest tokens whose probabilities add up to this.
  float top_p;
  // Keeps the tokens that are at least this share as likely as the likeliest.
  float min_p;
  // Above 1, it makes the last 64 tokens less likely.
  float repeat_penalty;
} GptSampling;

// May change the `count` logits of a speaker before a token is drawn. It must neither use the generator nor throw.
typedef void (*GptHook)(void *context, size_t speaker, float *logits, size_t count);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Loads the bytes of a model file, which are not needed afterwards.
enum GptError gpt_model_load(const uint8_t *file, size_t len, struct GptModel **model);

// Its generators keep what they need, and may outlive it. Null is allowed.
void gpt_model_free(struct GptModel *_model);

// How many tokens the model has, and how many it sees at once. If it `is_list`, its prompts start with a new line and
// its lines are items. Each output may be null.
enum GptError gpt_model_shape(const struct GptModel *model, size_t *vocab, size_t *context, bool *is_list);

// The bytes that a generator with these options will take, beside the model.
enum GptError gpt_generator_bytes(const struct GptModel *model, const struct GptOptions *options, size_t *bytes);

// Takes all the memory that the generator will use. Each speaker starts with its number as its seed.
enum GptError gpt_generator_new(const struct GptModel *model,
                                const struct GptOptions *options,
                                struct GptGenerator **generator);

// Null is allowed.
void gpt_generator_free(struct GptGenerator *_generator);

// The bytes of a token, which last as long as the model and do not end in a zero. It is for set-up, not for a hook.
enum GptError gpt_token(const struct GptModel *model, uint32_t id, const uint8_t **bytes, size_t *len);

// Ends every line where this would begin. It is case-sensitive, and up to 60 characters long.
enum GptError gpt_stop_at(struct GptGenerator *generator, const char *stop);

// Blocks each line of `words`: a whole word or phrase, in any letter case. A file's text will do.
enum GptError gpt_block(struct GptGenerator *generator, const char *words);

// Allows these characters. Once any is allowed, no other is.
enum GptError gpt_allow(struct GptGenerator *generator, const char *characters);

// Removes the stop strings, the blocked words and the allowed characters.
enum GptError gpt_clear_rules(struct GptGenerator *generator);

// Forgets a speaker's text.
enum GptError gpt_clear(struct GptGenerator *generator, size_t speaker);

// Appends to a speaker's text, which ends its line. Steps read it.
enum GptError gpt_feed(struct GptGenerator *generator, size_t speaker, const char *prompt);

// Makes the speaker `to` a copy of `from`. It would say the same until it is given another seed.
enum GptError gpt_fork(struct GptGenerator *generator, size_t from, size_t to);

// A speaker's settings, with the seed from which its random numbers would go on as they do.
enum GptError gpt_sampling(struct GptGenerator *generator, size_t speaker, struct GptSampling *sampling);

// Goes on with other settings, and from the start of their seed.
enum GptError gpt_set_sampling(struct GptGenerator *generator, size_t speaker, const struct GptSampling *sampling);

// Begins a line that goes on from the speaker's text. With `is_item` a new line ends it, as one does an item of a list.
enum GptError gpt_speak(struct GptGenerator *generator,
                        size_t speaker,
                        size_t min_tokens,
                        size_t max_tokens,
                        bool is_item);

// Runs up to `budget` tokens through the model, in turns among the speakers. `ran` gets how many, which is fewer if
// nobody has more to do. `hook`, `context` and `ran` may be null.
enum GptError gpt_step(struct GptGenerator *generator, size_t budget, GptHook hook, void *context, size_t *ran);

// Writes as many whole characters of the speaker's line as are ready and fit, and a zero. `capacity` must be 5 or
// more. `len` gets their bytes, and may be null.
enum GptError gpt_read(struct GptGenerator *generator, size_t speaker, char *to, size_t capacity, size_t *len);

// What a speaker is doing, or why its line is over. Some of a line that is over may still be unread.
enum GptError gpt_status(struct GptGenerator *generator, size_t speaker, enum GptStatus *status);

// Begins to score a text of up to 512 tokens as what the speaker says next. The speaker's own text stays as it is.
// Its line must be over, and read.
enum GptError gpt_start_score(struct GptGenerator *generator, size_t speaker, const char *line);

// The natural logarithm of that text's probability, once the status is `GPT_STATUS_SCORED`. `tokens` may be null.
enum GptError gpt_score(struct GptGenerator *generator, size_t speaker, float *log_probability, size_t *tokens);

// Writes all that a speaker needs to go on with the same text, but for the rules. `len` gets its bytes, even if they
// do not fit. If `to` is null, `len` gets a capacity that is always enough.
enum GptError gpt_save(struct GptGenerator *generator, size_t speaker, uint8_t *to, size_t capacity, size_t *len);

// Makes a speaker the one that was saved, from the same model, window and type of cache.
enum GptError gpt_restore(struct GptGenerator *generator, size_t speaker, const uint8_t *saved, size_t len);

// The message of this thread's last error. It lasts until the thread's next one.
const char *gpt_error_message(void);

// One speaker, one thread, and the model's whole context.
struct GptOptions gpt_options_default(void);

// A temperature of 0.8, and nothing cut off.
struct GptSampling gpt_sampling_default(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* GPT_H */
