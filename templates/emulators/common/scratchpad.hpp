/* One core's scratchpad, and the copies to and from it that are under way. The SDAA and BANG emulators share it.
 *
 * A copy that does not block takes effect only at its wait. Until then its target on the chip holds garbage. */
#ifndef OKL_SCRATCHPAD_HPP
#define OKL_SCRATCHPAD_HPP

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "emulator.h"

namespace {

using okl_emulator::violate;

constexpr char GARBAGE = char(0xff); // NaN in every floating type

class Scratchpad {
  public:
    enum Access : char { READ = 1, WRITE = 2 };

    void begin(char *start, size_t bytes) {
        start_ = start, bytes_ = bytes;
        copies_.clear();
        forbidden_.assign(bytes, 0);
        std::memset(start, GARBAGE, bytes);
    }

    void end() const {
        if (!copies_.empty()) violate("missing-wait", "the kernel ends with %zu copies under way", copies_.size());
    }

    bool holds(const void *address) const { return uintptr_t(address) - uintptr_t(start_) < bytes_; }
    size_t offset(const void *address) const { return uintptr_t(address) - uintptr_t(start_); }

    void check(const void *address, size_t bytes, size_t alignment, Access access, const char *who) const {
        const char *verb = access == READ ? "reads" : "writes";
        const size_t at = offset(address);
        if (at >= bytes_ || bytes > bytes_ - at)
            violate("scratchpad-bounds", "%s %s %zu B at offset %td of %zu B", who, verb, bytes, ptrdiff_t(at), bytes_);
        if (uintptr_t(address) % alignment)
            violate("alignment", "%s %s at offset %zu, which is not a multiple of %zu", who, verb, at, alignment);
        if (copies_.empty()) return;
        const char *states = forbidden_.data() + at;
        if (std::memchr(states, READ | WRITE, bytes) || (access == WRITE && std::memchr(states, WRITE, bytes)))
            violate("missing-wait", "%s %s at offset %zu while a copy is under way there", who, verb, at);
    }

    void copy(void *to, const void *from, size_t bytes, bool inwards, const char *who) {
        check(inwards ? to : from, bytes, 1, inwards ? WRITE : READ, who);
        if (inwards) okl_emulator::check_read(from, int64_t(bytes), who);
        else okl_emulator::check_write(to, int64_t(bytes), who);
        std::memcpy(to, from, bytes);
    }

    void start_copy(void *to, const void *from, size_t bytes, bool inwards, const void *group, const char *who) {
        const void *local = inwards ? to : from;
        check(local, bytes, 1, inwards ? WRITE : READ, who);
        if (inwards) std::memset(to, GARBAGE, bytes);
        std::memset(forbidden_.data() + offset(local), inwards ? READ | WRITE : WRITE, bytes);
        copies_.push_back({to, from, inwards, group, who, std::string(static_cast<const char *>(local), bytes)});
    }

    /* Copies have no order, so the last goes first. A kernel's destructor waits too, so this does not throw. */
    void wait(const void *group) noexcept {
        auto in_group = [&](const Copy &each) { return each.group == group; };
        for (auto each = copies_.rbegin(); each != copies_.rend(); ++each) {
            if (!in_group(*each)) continue;
            try {
                finish(*each);
            } catch (...) { // the violation is on record
            }
        }
        copies_.erase(std::remove_if(copies_.begin(), copies_.end(), in_group), copies_.end());
    }

  private:
    struct Copy {
        void *to;
        const void *from;
        bool inwards;
        const void *group;
        const char *who;
        std::string at_start; // its bytes on the chip
    };

    void finish(const Copy &pending) {
        const void *local = pending.inwards ? pending.to : pending.from;
        const size_t bytes = pending.at_start.size();
        std::memset(forbidden_.data() + offset(local), 0, bytes);
        if (std::memcmp(local, pending.at_start.data(), bytes))
            violate("missing-wait", "the bytes of a %s at offset %zu were written before its wait", pending.who, offset(local));
        copy(pending.to, pending.from, bytes, pending.inwards, pending.who);
    }

    char *start_ = nullptr;
    size_t bytes_ = 0;
    std::vector<char> forbidden_; // for each byte, the accesses that would race with a copy
    std::vector<Copy> copies_;
};

} // namespace

#endif
