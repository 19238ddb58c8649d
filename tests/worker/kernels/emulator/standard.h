// The system's headers, apart so that they are compiled only once.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <utility>
#include <vector>
