#include "order/guards.h"

#include <signal.h>

#include "order/work.h"
#include "pages.h"

namespace emulator::order {
namespace {

using footprint::Interval;

// The pages in which the GPU has yet to touch something, and to write something.
struct Protection {
  Interval touched{}, written{};

  bool operator==(const Protection&) const = default;
};

struct Guard {
  BlockRef block;
  Protection protection;
  bool has_holes = false;  // Whether the host has been let into some of its pages.
  Index gpu_users = 0;
};

// A page that the host has been let into.
struct Touch {
  BlockRef block;
  Index page;
  Index address;
  Lines lines;
  bool is_write;  // Where that is known.
  std::vector<char> before;
  bool has_junk = false;
};

const Index kPage = getpagesize();

auto& guards = *new std::map<const char*, Guard>;
auto& touches = *new std::map<Index, Touch>;  // By page.
thread_local std::vector<const char*> opened;
struct sigaction other_handler;

char* bytes_at(Index address) { return reinterpret_cast<char*>(address); }
bool is_in(Interval pages, Index address) { return pages.begin <= address && address < pages.end; }

bool protect(Interval pages, int rights) {
  return pages.begin == pages.end ||
         mprotect(bytes_at(pages.begin), pages.end - pages.begin, rights) == 0;
}

void widen(Interval& pages, Interval bytes) {
  const Index begin = bytes.begin & -kPage, end = pages::rounded_up(bytes.end, kPage);
  pages = {pages.end ? std::min(pages.begin, begin) : begin, std::max(pages.end, end)};
}

void lift(Guard& guard) {
  protect(guard.protection.touched, PROT_READ | PROT_WRITE);
  guard.protection = {};
  guard.has_holes = false;
}

// Calls `visit` with each address in the page that the access has.
template <class Visit>
void for_each_byte(const Access& access, Index page, const Visit& visit) {
  const Index end = page + kPage;
  for (auto run = access.bytes.next_after(page); run && run->begin < end;
       run = access.bytes.next_after(run->end)) {
    for (Index at = std::max(run->begin, page); at < std::min(run->end, end); ++at) visit(at);
  }
}

char junk_at(Index address) { return pages::kPoison >> 8 * (address & 1); }

bool is_surely_pending_write(const Access& access) {
  return access.mode == Mode::kWrite && !access.is_before(host) && !access.is_before(other_ranks);
}

// Once a page is open, no later read of it is seen. So what has not landed there is made junk, as
// it is on a GPU, until the host's touches are judged.
void hide_downloads(Touch& touch) {
  touch.has_junk = true;
  for (const Access& access : touch.block->history.accesses()) {
    if (!is_surely_pending_write(access)) continue;
    for_each_byte(access, touch.page, [](Index at) { *bytes_at(at) = junk_at(at); });
  }
}

void restore_downloads(const Touch& touch) {
  for (const Access& access : touch.block->history.accesses()) {
    if (!is_surely_pending_write(access)) continue;
    for_each_byte(access, touch.page, [&](Index at) {
      if (*bytes_at(at) == junk_at(at)) *bytes_at(at) = touch.before[at - touch.page];
    });
  }
}

void file_host_race(const Access& access, const Lines& lines, Mode mode, bool is_fault) {
  Excuse excuse = is_fault ? Excuse::kNone : Excuse::kSameValues;
  if (is_fault && access.is_before(other_ranks)) excuse = Excuse::kOtherRank;
  file({Cause::kHost, excuse, side_of(access), {.lines = lines, .mode = mode}});
}

// Gives whether it showed a fault.
bool judge(const Touch& touch) {
  bool is_fault = false;
  for (const Access& access : touch.block->history.accesses()) {
    if (access.is_before(host)) continue;
    bool has_changed = false;
    for_each_byte(access, touch.page,
                  [&](Index at) { has_changed |= *bytes_at(at) != touch.before[at - touch.page]; });
    const bool is_write = touch.is_write || has_changed;
    const bool is_hit = access.bytes.holds(touch.address);
    if (!has_changed && !(is_hit && (is_write || access.mode != Mode::kRead))) continue;
    const bool matters = has_changed || access.mode == Mode::kWrite || access.mode == Mode::kAtomic;
    file_host_race(access, touch.lines, is_write ? Mode::kWrite : Mode::kRead, matters);
    is_fault |= matters && !access.is_before(other_ranks);
  }
  return is_fault;
}

Guard* guard_around(Index address) {
  const auto after = guards.upper_bound(bytes_at(address));
  if (after == guards.begin()) return nullptr;
  Guard& guard = std::prev(after)->second;
  return is_in(guard.protection.touched, address) ? &guard : nullptr;
}

bool meets_unfinished_work(const Block& block, Index page) {
  return std::ranges::any_of(block.history.accesses(), [&](const Access& access) {
    const auto run = access.bytes.next_after(page);
    return run && run->begin < page + kPage && !access.is_before(host);
  });
}

// False if the address is not in pinned memory.
bool let_host_in(Index address) {
  const Index page = address & -kPage;
  const BlockRef block = block_at(bytes_at(page));
  if (!block || block->device != kPinned) return false;
  const Lines lines = users_lines();
  const std::lock_guard held(lock);
  Guard* guard = guard_around(address);
  if (!guard || touches.contains(page)) return true;  // Another thread has opened it since.
  const bool is_write = !is_in(guard->protection.written, address);
  guard->has_holes = true;
  if (!protect({page, page + kPage}, PROT_READ | PROT_WRITE)) lift(*guard);  // Too many holes.
  if (meets_unfinished_work(*block, page)) {
    Touch& touch = touches[page] = {block, page, address, lines, is_write};
    touch.before.assign(bytes_at(page), bytes_at(page + kPage));
    const auto is_hit = [&](const Access& each) {
      return each.mode == Mode::kWrite && !each.is_before(host) && each.bytes.holds(address);
    };
    // A race that is certain to be reported needs no junk, which would only raise another error.
    if (std::ranges::none_of(block->history.accesses(), is_hit)) hide_downloads(touch);
  }
  return true;
}

void handle(int signal, siginfo_t* facts, void*) {
  const bool is_refused_access = facts->si_code == SEGV_ACCERR;
  if (is_refused_access && let_host_in(reinterpret_cast<Index>(facts->si_addr))) return;
  // A true crash. If the other handler passes it back, the default one gets it.
  sigaction(signal, &other_handler, nullptr);
  other_handler = {};
  if (facts->si_code <= 0) raise(signal);  // It was sent, and so would not come again.
}

void put_handler_first() {
  struct sigaction own{}, before{};
  own.sa_sigaction = handle;
  own.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &own, &before);
  if (before.sa_sigaction != handle) other_handler = before;
}

// Gives whether the guard is still needed.
bool update(Guard& guard) {
  if (guard.gpu_users) return true;
  Protection wanted;
  for (const Access& access : guard.block->history.accesses()) {
    if (access.is_before(host)) continue;
    widen(wanted.touched, access.bytes.hull());
    if (access.mode != Mode::kRead) widen(wanted.written, access.bytes.hull());
  }
  if (wanted != guard.protection || guard.has_holes) {
    lift(guard);
    if (wanted.touched.end) put_handler_first();
    protect(wanted.touched, PROT_READ);
    protect(wanted.written, PROT_NONE);
    guard.protection = wanted;
  }
  return wanted.touched.end;
}

}  // namespace

void guard(const BlockRef& block) {
  if (block->is_in_use) update(guards.try_emplace(block->begin, block).first->second);
}

void unguard(Block& block) {
  const auto found = guards.find(block.begin);
  if (found == guards.end()) return;
  judge_host_touches();
  lift(found->second);
  guards.erase(found);
}

void judge_host_touches() {
  if (touches.empty()) return;
  std::vector<const Touch*> in_turn;
  for (const auto& [page, touch] : touches) {
    if (touch.has_junk) restore_downloads(touch);
    in_turn.push_back(&touch);
  }
  // Those of torch's own threads have no line, and tell less.
  std::ranges::stable_partition(in_turn, [](const Touch* each) { return each->lines[0].file; });
  const Block* at_fault = nullptr;
  for (const Touch* touch : in_turn) {
    if (touch->block.get() != at_fault && judge(*touch)) at_fault = touch->block.get();
  }
  touches.clear();
  for (auto& [address, each] : guards) update(each);
}

void update_guards() {
  for (auto each = guards.begin(); each != guards.end();)
    each = update(each->second) ? std::next(each) : guards.erase(each);
}

void open_to_gpu(const BlockRef& block) {
  if (!block || block->device != kPinned) return;
  const std::lock_guard held(lock);
  judge_host_touches();
  Guard& guard = guards.try_emplace(block->begin, block).first->second;
  ++guard.gpu_users;
  lift(guard);
  opened.push_back(block->begin);
}

void close_to_gpu() {
  if (opened.empty()) return;
  const std::lock_guard held(lock);
  for (const char* address : std::exchange(opened, {})) {
    const auto found = guards.find(address);
    if (found == guards.end() || !found->second.gpu_users) continue;
    --found->second.gpu_users;
    if (!update(found->second)) guards.erase(found);
  }
}

EXPORTED void open_pinned(const void* address) { open_to_gpu(block_at(address)); }
EXPORTED void close_pinned() { close_to_gpu(); }

// For when another handler of crashes has been installed.
EXPORTED void keep_guarding() {
  const std::lock_guard held(lock);
  if (!guards.empty()) put_handler_first();
}

}  // namespace emulator::order
