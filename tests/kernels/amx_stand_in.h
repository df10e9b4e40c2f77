// AMX's instructions in software, after Intel's manual. Where the hardware would trap, this ends the program with the reason.
// It also refuses a tile that is read before it is written, since another user of the thread may have left anything there.
struct Tile {
  int rows, row_bytes;
  bool is_written;
  uint8_t bytes[16][64];
};

thread_local Tile tiles[8];
thread_local bool are_configured;

inline void require(bool holds, const char* rule) {
  if (!holds) __builtin_printf("AMX: %s\n", rule), __builtin_exit(1);
}

inline void configure_tiles(const TileConfig& config) {
  static_assert(sizeof config == 64);
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(&config);
  require(bytes[0] == 1, "the palette must be 1");
  for (int at = 1; at < 16; ++at) require(!bytes[at], "the start row and the reserved bytes must be zero");
  for (int number = 0; number < 16; ++number) {
    const int row_bytes = bytes[16 + 2 * number] | bytes[17 + 2 * number] << 8, rows = bytes[48 + number];
    require(number < 8 ? rows <= 16 && row_bytes <= 64 && !rows == !row_bytes : !rows && !row_bytes, "a tile's size is not allowed");
    if (number < 8) tiles[number] = {rows, row_bytes};
  }
  are_configured = true;
}

inline void release_tiles() { are_configured = false; }

template <int kTile>
Tile& tile(bool is_read) {
  static_assert(0 <= kTile && kTile < 8);
  require(are_configured && tiles[kTile].rows && tiles[kTile].row_bytes % 4 == 0, "the tile is not configured");
  require(!is_read || tiles[kTile].is_written, "the tile holds nothing");
  tiles[kTile].is_written = true;
  return tiles[kTile];
}

template <int kTile>
void zero_tile() {
  __builtin_memset(tile<kTile>(false).bytes, 0, sizeof Tile::bytes);
}

template <int kTile>
void load_tile(const void* from, int64_t stride) {
  Tile& to = tile<kTile>(false);
  for (int row = 0; row < to.rows; ++row) __builtin_memcpy(to.bytes[row], static_cast<const char*>(from) + row * stride, to.row_bytes);
}

template <int kTile>
void store_tile(void* to, int64_t stride) {
  const Tile& from = tile<kTile>(true);
  for (int row = 0; row < from.rows; ++row) __builtin_memcpy(static_cast<char*>(to) + row * stride, from.bytes[row], from.row_bytes);
}

template <int kSums, int kSigned, int kUnsigned>
__attribute__((no_sanitize("address", "undefined"))) void multiply_tiles() {
  static_assert(kSums != kSigned && kSums != kUnsigned && kSigned != kUnsigned);
  Tile &c = tile<kSums>(true), &a = tile<kSigned>(true), &b = tile<kUnsigned>(true);
  require(c.rows == a.rows && a.row_bytes == 4 * b.rows && c.row_bytes == b.row_bytes, "the three tiles' sizes do not fit");
  for (int m = 0; m < c.rows; ++m)
    for (int n = 0; n < c.row_bytes; n += 4) {
      uint32_t sum;
      __builtin_memcpy(&sum, c.bytes[m] + n, 4);
      for (int k = 0; k < a.row_bytes; ++k) sum += int8_t(a.bytes[m][k]) * b.bytes[k / 4][n + k % 4];
      __builtin_memcpy(c.bytes[m] + n, &sum, 4);
    }
}
