#include "trace/repeats.h"
#include "trace/batch.h"

wk_item wk_item_of(const wk_record *record) {
    wk_key key;
    wk_key_start(&key);
    wk_key_add_record(&key, record);
    wk_item item = {.hash = wk_key_hash(&key), .serial = record->serial};
    wk_key_free(&key);
    return item;
}

/* Knuth, Morris and Pratt's table, built backwards from the last quarter, gives each candidate's period. */
wk_repeat wk_find_repeat(wk_item *items, int count) {
    int window = count - count / 4;
    wk_item *last = &items[window - 1];
    wk_repeat found = {.end = window};
    for (int i = 1, border = 0; i < window; i++) {
        while (border > 0 && last[-i].hash != last[-border].hash) border = last[1 - border].border;
        if (last[-i].hash == last[-border].hash) border++;
        last[-i].border = border;
        int length = i + 1;
        if (2 * border >= length && 2 * length >= window)
            found = (wk_repeat){window - length, window, length - border};
    }
    while (found.period && found.end < count && items[found.end].hash == items[found.end - found.period].hash)
        found.end++;
    return found;
}
