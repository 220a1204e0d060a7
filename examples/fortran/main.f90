program main
  use, intrinsic :: iso_c_binding
  use cdtp_module
  implicit none
  integer, parameter :: lx = 8
  integer(c_int64_t), parameter :: nel = 10
  real(c_double), dimension(lx, lx, lx, nel) :: x, dr, ds, dt, dtx
  real(c_double) :: dxt(lx, lx), dyt(lx, lx), dzt(lx, lx), w3(lx, lx, lx), plain
  integer(c_int8_t), allocatable :: workspace(:)
  integer(c_size_t) :: bytes
  integer :: i, j, k, e

  call random_number(x); call random_number(w3)
  call random_number(dr); call random_number(ds); call random_number(dt)
  call random_number(dxt); call random_number(dyt); call random_number(dzt)

  bytes = cdtp_workspace_size(nel, c_null_ptr)
  allocate (workspace(bytes))
  if (cdtp_run(x, dr, ds, dt, dxt, dyt, dzt, w3, dtx, nel, workspace, bytes, c_null_ptr) /= 0) error stop 1

  do e = 1, nel; do k = 1, lx; do j = 1, lx; do i = 1, lx
    plain = sum(dxt(i, :) * x(:, j, k, e) * w3(:, j, k) * dr(:, j, k, e)) &
          + sum(dyt(j, :) * x(i, :, k, e) * w3(i, :, k) * ds(i, :, k, e)) &
          + sum(dzt(k, :) * x(i, j, :, e) * w3(i, j, :) * dt(i, j, :, e))
    if (.not. abs(dtx(i, j, k, e) - plain) < 1d-13) error stop 2
  end do; end do; end do; end do
  print '(a)', 'cdtp agrees with plain Fortran'
end program main
