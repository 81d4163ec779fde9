// The order of operations, and the races among them. See streams.h.
#include <cstring>

#include "streams.h"

namespace stand_in {
namespace {

constexpr unsigned kCallsForEachProgress = 50;

auto& streams = *new std::vector<Stream*>;
auto& host_order = *new VectorClock;

bool has_copy_before(const Stream& stream, const VectorClock& order) {
  return !stream.late_copies.empty() && stream.late_copies.front().order[stream.index] <= order[stream.index];
}

void finish_copies_before(const VectorClock& order) {
  for (Stream* stream : streams) {
    while (has_copy_before(*stream, order)) {
      const Stream::LateCopy copy = std::move(stream->late_copies.front());
      stream->late_copies.pop_front();
      finish_copies_before(copy.order);
      copy.perform();
    }
  }
}

void maybe_make_progress() {
  if (chance() % kCallsForEachProgress) return;
  std::vector<Stream*> busy;
  for (Stream* stream : streams) {
    if (!stream->late_copies.empty()) busy.push_back(stream);
  }
  if (busy.empty()) return;
  const auto& copies = busy[chance() % busy.size()]->late_copies;
  finish_copies_before(VectorClock(copies[chance() % copies.size()].order));
}

bool races(const Access& access, const Stream& other, Tick known) {
  for (auto past = other.accesses.rbegin(); past != other.accesses.rend() && past->tick > known; ++past) {
    if (past->start < access.stop && access.start < past->stop && (past->writes || access.writes))
      return true;
  }
  return false;
}

void check_for_races(const char* name, const Access& access, const Stream& stream) {
  for (const Stream* other : streams) {
    if (other != &stream && races(access, *other, stream.end.order[other->index])) {
      report_fault(std::string(name) + " on stream " + std::to_string(stream.index) +
                   " races with an access on stream " + std::to_string(other->index) + ".");
    }
  }
}

}  // namespace

Tick VectorClock::advance(size_t stream) {
  ticks_.resize(std::max(ticks_.size(), stream + 1));
  return ++ticks_[stream];
}

void VectorClock::merge(const VectorClock& other) {
  ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
  for (size_t stream = 0; stream < ticks_.size(); ++stream) {
    ticks_[stream] = std::max(ticks_[stream], other[stream]);
  }
}

void Copy::perform() const { memmove(backing_of(target), backing_of(source), nbytes); }

void Stream::enqueue(const char* name, std::span<const Access> ranges, Seconds duration) {
  if (mode == Mode::kTiming) {
    end.time = std::max(end.time, host_time()) + kLatency + duration;
    return;
  }
  maybe_make_progress();
  end.order.merge(host_order);
  const Tick tick = end.order.advance(index);
  for (const Access& access : ranges) {
    check_for_races(name, access, *this);
    accesses.push_back({access, tick});
  }
}

void Stream::catch_up() { finish_copies_before(end.order); }

Stream& stream_of(cudaStream_t handle) {
  static Stream* const defaults = new Stream[kMostDevices];
  const bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  Stream& stream = is_default ? defaults[current_device] : *reinterpret_cast<Stream*>(handle);
  if (stream.index < 0) {
    stream.index = streams.size();
    streams.push_back(&stream);
  }
  return stream;
}

void synchronize(const Moment& moment) {
  if (mode == Mode::kTiming) return hold_host_until(moment.time);
  finish_copies_before(moment.order);
  host_order.merge(moment.order);
  for (Stream* stream : streams) {  // Whatever is queued from now on comes after these.
    auto& past = stream->accesses;
    while (!past.empty() && past.front().tick <= host_order[stream->index]) past.pop_front();
  }
}

void synchronize_all() {
  for (const Stream* stream : streams) synchronize(stream->end);
}

bool is_in_use(const Access& range) {
  return std::ranges::any_of(streams,
                             [&](Stream* other) { return races(range, *other, host_order[other->index]); });
}

bool is_reached(const Moment& moment) {
  if (mode == Mode::kTiming) return moment.time <= host_time();
  maybe_make_progress();  // Or a loop that polls would never end.
  for (const Stream* stream : streams) {
    if (has_copy_before(*stream, moment.order)) return false;
  }
  synchronize(moment);
  return true;
}

}  // namespace stand_in
