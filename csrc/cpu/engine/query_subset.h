// A subset of a call's queries, presented as a Slice, and a cursor over their excluded ids.
#pragma once

#include "float_engine.h"

namespace kgscore::KG_TARGET {

class QuerySubset {
 public:
  // Consecutive queries are used in place.
  QuerySubset(const Slice& whole, Range rows) : slice_(whole), first_(rows.begin) {
    slice_.queries += rows.begin * whole.entities.cols;
    slice_.num_queries = rows.size();
  }

  // The rows of `parent` for which keep(row) holds.
  template <class Keep> QuerySubset(const QuerySubset& parent, Keep keep) : slice_(parent.slice_), first_(0) {
    const int64_t width = slice_.entities.cols;
    rows_.reserve(parent.size());
    for (int64_t row = 0; row < parent.size(); ++row) {
      if (keep(row)) rows_.push_back(row);
    }
    slice_.num_queries = rows_.size();
    if (size() < parent.size()) copies_ = Buffer<float>(size() * width);
    for (int64_t i = 0; i < size(); rows_[i] = parent[rows_[i]], ++i) {
      if (copies_.get()) std::copy_n(slice_.queries + rows_[i] * width, width, copies_.get() + i * width);
    }
    if (copies_.get()) slice_.queries = copies_.get();
  }

  const Slice& slice() const { return slice_; }
  int64_t size() const { return slice_.num_queries; }
  Range rows() const { return {0, size()}; }

  // The index of this row among the whole call's queries.
  int64_t operator[](int64_t row) const { return rows_.empty() ? first_ + row : rows_[row]; }

 private:
  Slice slice_;
  int64_t first_;
  std::vector<int64_t> rows_;
  Buffer<float> copies_;
};

// Calls visit(QuerySubset) on batches of queries whose scratch, at `row_bytes` each, fits a quarter of the workspace.
template <class Visit>
void for_each_batch(const Slice& slice, int64_t row_bytes, const Resources& resources, Visit visit) {
  const int64_t size = cpu::even_piece(slice.num_queries, resources.workspace / 4 / row_bytes, 1);
  for_each_piece({0, slice.num_queries}, size, [&](Range rows) { visit(QuerySubset(slice, rows)); });
}

// Keeps each query's position in its excluded ids, for each task. A binary search in every block would cost half as
// much as screening the block.
class Exclusions {
 public:
  Exclusions(const QuerySubset& queries, const IdSets& sets, const Plan& plan)
      : queries_(queries), sets_(sets), cursors_(plan) {}

  // Calls visit(i) for each excluded entity `first + i` of a block. A task must give every block, in order.
  template <class Visit>
  KG_INLINE void for_each(const Task& task, int64_t row, int64_t first, int64_t count, Visit visit) {
    if (!sets_.ids) return;
    Cursor& cursor = cursors_.at(task, row);
    const int64_t first_id = queries_.slice().first_id + first;
    if (first == task.entities.begin) {
      const IdList list = ids_of(sets_, queries_[row]);
      cursor.move({list.from(first_id), list.last});
    }
    for (; cursor.id < first_id + count; cursor.move({cursor.rest.first + 1, cursor.rest.last}))
      visit(cursor.id - first_id);
  }

  // The same entities as bits: a word for each vector of the block, and a bit for each lane.
  KG_INLINE auto lanes(const Task& task, int64_t row, int64_t first, int64_t count) {
    std::array<uint16_t, kMaxBlockEntities / kLanes> words{};
    for_each(task, row, first, count, [&](uint64_t i) KG_LAMBDA { words[i / kLanes] |= 1u << i % kLanes; });
    return words;
  }

  static constexpr int64_t kRowBytes = 24;

 private:
  struct Cursor {
    IdList rest;
    int64_t id;  // the first id of `rest`, or INT64_MAX

    KG_INLINE void move(IdList to) { rest = to, id = to.size() ? *to.first : INT64_MAX; }
  };

  const QuerySubset& queries_;
  IdSets sets_;
  RowParts<Cursor> cursors_;
};

}  // namespace kgscore::KG_TARGET
