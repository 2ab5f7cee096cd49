// Stands in for the one call of CANN's runtime that a launcher makes.
#pragma once
#include <cstdint>
#include <cstdlib>

inline int rtGetC2cCtrlAddr(uint64_t* address, uint32_t* length) {
  *address = 0xff75, *length = 8;
  const char* status = std::getenv("STAND_IN_STATUS");
  return status ? std::atoi(status) : 0;
}
