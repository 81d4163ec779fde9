// The byte cast. It is made of torch's own views, so it serves every device, and the alias shares the
// storage.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

namespace {

using torch::headeronly::IntHeaderOnlyArrayRef;
using torch::stable::Tensor;

template <class... Arguments>
Tensor call(const char* op, const char* overload, const Arguments&... arguments) {
  StableIValue stack[] = {torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(op, overload, stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

Tensor cast_to_byte_tensor(const Tensor& tensor) {
  STD_TORCH_CHECK(tensor.is_contiguous(), "cast_to_byte_tensor needs a contiguous tensor.");
  const int64_t size = tensor.numel(), stride = 1;
  // Not view(-1), which would keep the free stride of a tensor with one element.
  Tensor flat = call("aten::as_strided", "", tensor, IntHeaderOnlyArrayRef(size),
                     IntHeaderOnlyArrayRef(stride), std::optional<int64_t>());
  return call("aten::view", "dtype", flat, torch::headeronly::ScalarType::Byte);
}

}  // namespace

STABLE_TORCH_LIBRARY(torchspill_utils, library) {
  library.def("cast_to_byte_tensor(Tensor(a) tensor) -> Tensor(a)");
}

STABLE_TORCH_LIBRARY_IMPL(torchspill_utils, CompositeImplicitAutograd, library) {
  library.impl("cast_to_byte_tensor", TORCH_BOX(&cast_to_byte_tensor));
}
