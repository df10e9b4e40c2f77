// The kernels for one instruction set, which the build names in INSTRUCTION_SET.
#include "attention.h"
#include "delta_rule.h"
#include "float_product.h"
#include "gating.h"
#include "layer_norm.h"
#include "look_up.h"
#include "paged_attention.h"
#include "rotary.h"
#include "sampling.h"
#include "vector_multiplier.h"

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace jaxformers {
const Kernels INSTRUCTION_SET = {NAME_OF(INSTRUCTION_SET), {quantized_product<VectorMultiplier>, quantized_product<VectorMultiplier>},
                                 float_product, int8_rows, attention, paged_attention, layer_norm, gate, rotate_heads, delta_rule, sample};
}
