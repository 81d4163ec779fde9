// Copies and fills.
#include <cstring>

#include "streams.h"

namespace stand_in {
namespace {

// Such as item()'s. In a timing run, only these are made.
constexpr size_t kSmallCopy = 64;

bool is_made(size_t nbytes) { return mode != Mode::kTiming || nbytes <= kSmallCopy; }

// An op's host code may clear or copy into a tensor that the CPU's kernel has yet to read.
bool is_made_on_device(size_t nbytes) { return is_made(nbytes) && !is_in_op; }

// It may not run past its allocation, or past its pinned range.
bool is_whole(Address address, size_t nbytes) {
  if (is_on_device(address)) return is_mapped(address, nbytes);
  const Address end = pinned.end_of(address);
  return !end || address + nbytes <= end;
}

cudaMemcpyKind kind_of(const Copy& copy) {
  if (is_on_device(copy.source)) {
    return is_on_device(copy.target) ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
  }
  return is_on_device(copy.target) ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost;
}

void enqueue_copy(Stream& stream, const char* name, const Copy& copy, Seconds duration) {
  const Access ranges[] = {{copy.target, copy.target + copy.nbytes, true},
                           {copy.source, copy.source + copy.nbytes, false}};
  stream.enqueue(name, ranges, duration);
}

void copy_on_device(Stream& stream, const Copy& copy) {
  counts.device_copies.add(copy.nbytes);
  enqueue_copy(stream, "A copy on the device", copy, through_memory(2.0 * copy.nbytes));
  stream.catch_up();
  if (is_made_on_device(copy.nbytes)) copy.perform();
}

void copy_pinned(Stream& stream, const Copy& copy, bool is_upload) {
  (is_upload ? counts.uploads : counts.downloads).add(copy.nbytes);
  enqueue_copy(stream, is_upload ? "An upload" : "A download", copy, over_the_link(copy.nbytes));
  if (mode != Mode::kTiming) {
    stream.late_copies.push_back({copy, stream.end.order});
  } else if (is_made(copy.nbytes)) {
    copy.perform();
  }
}

// The call is done with the host's memory when it returns. Only a download is sure to have finished.
void copy_pageable(Stream& stream, const Copy& copy, bool is_upload) {
  (is_upload ? counts.pageable_uploads : counts.pageable_downloads).add(copy.nbytes);
  const Address on_device = is_upload ? copy.target : copy.source;
  const Access range = {on_device, on_device + copy.nbytes, is_upload};
  stream.enqueue("A pageable copy", {&range, 1}, over_the_link(copy.nbytes));
  is_upload ? stream.catch_up() : synchronize(stream.end);
  if (is_made(copy.nbytes)) copy.perform();
}

}  // namespace

EXPORT cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t nbytes, cudaMemcpyKind stated,
                                   cudaStream_t handle) {
  if (!nbytes) return cudaSuccess;
  Lock lock;
  const Copy copy = {Address(target), Address(source), nbytes};
  const cudaMemcpyKind kind = kind_of(copy);
  if ((stated != kind && stated != cudaMemcpyDefault) || kind == cudaMemcpyHostToHost ||
      !is_whole(copy.target, nbytes) || !is_whole(copy.source, nbytes)) {
    return fail(cudaErrorInvalidValue);
  }
  const bool is_upload = kind == cudaMemcpyHostToDevice;
  if (kind == cudaMemcpyDeviceToDevice) {
    copy_on_device(stream_of(handle), copy);
  } else if (pinned.end_of(is_upload ? copy.source : copy.target)) {
    copy_pinned(stream_of(handle), copy, is_upload);
  } else {
    copy_pageable(stream_of(handle), copy, is_upload);
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemcpy(void* target, const void* source, size_t nbytes, cudaMemcpyKind kind) {
  if (const cudaError_t error = cudaMemcpyAsync(target, source, nbytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

EXPORT cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t nbytes,
                                       cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, nbytes, cudaMemcpyDeviceToDevice, stream);
}

EXPORT cudaError_t cudaMemsetAsync(void* target, int byte, size_t nbytes, cudaStream_t handle) {
  if (!nbytes) return cudaSuccess;
  Lock lock;
  const Access range = {Address(target), Address(target) + nbytes, true};
  if (!is_mapped(range.start, nbytes)) return fail(cudaErrorInvalidValue);
  counts.memsets.add(nbytes);
  Stream& stream = stream_of(handle);
  stream.enqueue("A memset", {&range, 1}, through_memory(nbytes));
  stream.catch_up();
  if (is_made_on_device(nbytes)) memset(backing_of(range.start), byte, nbytes);
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemset(void* target, int byte, size_t nbytes) {
  return cudaMemsetAsync(target, byte, nbytes, nullptr);
}

}  // namespace stand_in
