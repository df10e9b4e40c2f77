// The kernels for one instruction set, which the build names in INSTRUCTION_SET.
#include "attention.h"
#include "float_product.h"
#include "int8_product.h"
#include "layer_norm.h"

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace jaxformers {
const Kernels INSTRUCTION_SET = {NAME_OF(INSTRUCTION_SET), int8_product, float_product, attention, layer_norm};
}
