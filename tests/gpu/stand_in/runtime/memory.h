// The host cannot touch a device address. Its bytes are at a fixed distance from it, in the *backing*.
#pragma once

#include <map>

#include "state.h"

namespace stand_in {

using Address = uintptr_t;

// Sizes, by address.
struct Ranges : std::map<Address, size_t> {
  // Where the range that holds `address` ends, or 0.
  Address end_of(Address address) const;
};

constexpr size_t kDeviceSpan = size_t(1) << 44;

inline auto& pinned = *new Ranges;
inline int64_t used_bytes[kMostDevices], registered_bytes;

Address first_device_address();
bool is_on_device(Address address);
bool is_mapped(Address address, size_t nbytes);
// Where the host finds the bytes of any address.
void* backing_of(Address address);

// Addresses are never used twice, so a stale one stays invalid.
Address reserve(size_t nbytes);
void map(Address address, size_t nbytes);
void unmap(Address address, size_t nbytes);
// False if the device has no room.
bool charge(int device, size_t nbytes);

}  // namespace stand_in
