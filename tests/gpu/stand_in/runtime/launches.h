// Kernels compute nothing here. They are counted, listed and timed.
#pragma once

#include "streams.h"

namespace stand_in {

inline bool is_listing;
// A line for each: its name, its grid and block or its shape, and its operands' alignments, between tabs.
inline auto& launch_list = *new std::string;

void count_launch(const char* name, cudaStream_t stream, Seconds duration);
void list_launch(const std::string& name, std::initializer_list<int64_t> sizes,
                 std::initializer_list<int64_t> alignments = {});

}  // namespace stand_in
