! Three reductions and a mixed wait through a Fortran binding, which the macro BINDING names.
program sums
  use BINDING
  implicit none
  integer :: rank, error, blocks(4), block
  integer, asynchronous :: total, received
  double precision :: values(3)
  REQUEST :: requests(2)

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  values = rank
  call MPI_Allreduce(MPI_IN_PLACE, values, 3, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  call MPI_Iallreduce(rank, total, 1, MPI_INTEGER, MPI_MAX, MPI_COMM_WORLD, requests(1), error)
  call MPI_Irecv(received, 1, MPI_INTEGER, 3 - rank, 0, MPI_COMM_WORLD, requests(2), error)
  call MPI_Send(rank, 1, MPI_INTEGER, 3 - rank, 0, MPI_COMM_WORLD, error)
  call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, error)
  blocks = [1, 2, 3, 4]
  call MPI_Reduce_scatter_block(blocks, block, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  if (any(values /= 6) .or. total /= 3 .or. received /= 3 - rank .or. block /= 4 * (rank + 1)) error stop
  if (requests(1) /= MPI_REQUEST_NULL) error stop
  call MPI_Finalize(error)
  print '(a, i0, a)', 'rank ', rank, ' is done, with 3 to take'
end program
