// The runtime's calls for streams, events and capture.
#include "streams.h"

#include <atomic>

namespace stand_in {
namespace {

using WaitFilter = bool (*)();
std::atomic<WaitFilter> wait_filter;

// Before the lock is taken, as the filter needs the interpreter's.
bool is_left_out() {
  const WaitFilter filter = wait_filter;
  return filter && filter();
}

Moment& moment_of(cudaEvent_t event) { return *reinterpret_cast<Moment*>(event); }

}  // namespace

EXPORT void stand_in_filter_waits(WaitFilter filter) { wait_filter = filter; }

// --- Streams. Each is non-blocking, as torch's are. ---

EXPORT cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = reinterpret_cast<cudaStream_t>(new Stream);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}

EXPORT cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (is_left_out()) return cudaSuccess;
  Lock lock;
  ++counts.stream_waits;
  Moment& end = stream_of(stream).end;
  end.order.merge(moment_of(event).order);
  end.time = std::max(end.time, moment_of(event).time);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Lock lock;
  return is_reached(stream_of(stream).end) ? cudaSuccess : cudaErrorNotReady;
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock;
  ++counts.stream_synchronizes;
  synchronize(stream_of(stream).end);
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  ++counts.device_synchronizes;
  synchronize_all();
  return cudaSuccess;
}

// --- Events ---

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  Lock lock;
  ++counts.events_created;
  counts.blocking_events_created += bool(flags & cudaEventBlockingSync);
  counts.timing_events_created += !(flags & cudaEventDisableTiming);
  *event = reinterpret_cast<cudaEvent_t>(new Moment);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &moment_of(event);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock;
  ++counts.event_records;
  Moment& moment = moment_of(event) = stream_of(stream).end;
  moment.time = std::max(moment.time, host_time());
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock;
  ++counts.event_queries;
  return is_reached(moment_of(event)) ? cudaSuccess : cudaErrorNotReady;
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (is_left_out()) return cudaSuccess;
  Lock lock;
  ++counts.event_synchronizes;
  synchronize(moment_of(event));
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop) {
  Lock lock;
  *milliseconds = (moment_of(stop).time - moment_of(start).time) * 1e3;
  return cudaSuccess;
}

// --- Capture is only a status. No graph is made. ---

EXPORT void stand_in_set_capturing(cudaStream_t stream, bool is_capturing) {
  Lock lock;
  stream_of(stream).is_capturing = is_capturing;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Lock lock;
  ++counts.capture_queries;
  *status = stream_of(stream).is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                            const cudaGraphEdgeData**, size_t*) {
  if (id) *id = 1;
  return cudaStreamIsCapturing(stream, status);
}

EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

}  // namespace stand_in
