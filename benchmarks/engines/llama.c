// libllama's calls with plain arguments. Its structs change between builds, so only its own header knows them.
#include <llama.h>
#include <stddef.h>

struct llama_model *open_model(const char *path) {
    llama_backend_init();
    struct llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 0;
    return llama_model_load_from_file(path, params);
}

int quantize(const char *from, const char *to, enum llama_ftype type) {
    struct llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = type;
    return llama_model_quantize(from, to, &params);
}

// A context for `rows` sequences and `tokens` in all.
struct llama_context *open_context(struct llama_model *model, int rows, int tokens, int threads, bool encoder) {
    struct llama_context_params params = llama_context_default_params();
    params.n_seq_max = rows;
    params.n_ctx = params.n_batch = tokens;
    if (encoder) params.n_ubatch = tokens;
    params.n_threads = params.n_threads_batch = threads;
    params.embeddings = params.kv_unified = encoder;
    params.pooling_type = LLAMA_POOLING_TYPE_NONE;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    return llama_init_from_model(model, params);
}

void forget(struct llama_context *context) { llama_memory_clear(llama_get_memory(context), false); }

void forget_from(struct llama_context *context, int position) { llama_memory_seq_rm(llama_get_memory(context), -1, position, -1); }

// The hidden states or logits of the tokens marked in `wanted`, valid until the next call; NULL on failure.
float *forward(struct llama_context *context, bool encoder, int count, llama_token *ids, llama_pos *positions,
               llama_seq_id *rows, int8_t *wanted) {
    int32_t ones[count];
    llama_seq_id *owners[count];
    for (int i = 0; i < count; i++) ones[i] = 1, owners[i] = rows + i;
    struct llama_batch batch = {
        .n_tokens = count, .token = ids, .pos = positions, .n_seq_id = ones, .seq_id = owners, .logits = wanted};
    if (encoder) return llama_encode(context, batch) ? NULL : llama_get_embeddings(context);
    return llama_decode(context, batch) ? NULL : llama_get_logits(context);
}
